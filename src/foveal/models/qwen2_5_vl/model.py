"""Qwen2.5-VL's vision tower, patch merger and decoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import MLP, GatedMLP
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import base_frequencies, grid_frequencies, read_tower_theta
from foveal.layers.tower import TowerBlock, TowerConfig
from foveal.media.views import View, coordinates, squares
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer
from foveal.weights.source import Weights

TEXT_DEFAULTS: dict[str, Any] = {
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
USUAL_SECTIONS = {"mrope_section": [16, 24, 24]}


@dataclass(frozen=True)
class VisionConfig:
    tower: TowerConfig
    theta: float
    frames: int  # The number of frames in one patch.
    merge: int  # The side of the squares of patches that become one token.
    window: int  # The side of a window, in patches.
    global_blocks: list[int]  # These attend across the whole view.
    ticks_per_second: float  # How far a second of video advances the time position.

    @classmethod
    def read(cls, config: Settings) -> "VisionConfig":
        vision = config.section("vision_config")
        for key in ("in_chans", "in_channels"):
            vision.require(key, 3)
        usual = {
            "hidden_size": 3584,
            "intermediate_size": 3420,
            "num_hidden_layers": vision.size("depth", 32),
            "num_attention_heads": vision.size("num_heads", 16),
            "patch_size": 14,
            "hidden_act": "silu",
            "layer_norm_eps": 1e-6,
        }
        tower = TowerConfig.read(vision.with_defaults(usual))
        merge = vision.size("spatial_merge_size", 2)
        window = vision.size("window_size", 112) // (merge * tower.patch_size) * merge
        if not window:
            raise ModelError(f"{vision.origin}: window_size is smaller than one token's patches")
        return cls(
            tower=tower,
            theta=read_tower_theta(vision),
            frames=vision.size("temporal_patch_size", 2),
            merge=merge,
            window=window,
            global_blocks=vision.sizes("fullatt_block_indexes", [7, 15, 23, 31]),
            ticks_per_second=vision.positive("tokens_per_second", 4),
        )


class VisionEncoder:
    def __init__(self, config: VisionConfig, weights: Weights, text_width: int) -> None:
        self.config, c = config, config.tower
        frequencies = base_frequencies(config.theta, c.head_dim // 2)
        self.frequencies = weights.ops.tensor(grid_frequencies(frequencies, frequencies))
        kernel = (3, config.frames, c.patch_size, c.patch_size)
        self.patch_embedding = weights.linear("patch_embed.proj", c.width, kernel)
        self.blocks = [_block(c, weights / "blocks" / i) for i in range(c.layers)]
        self.norm = RMSNorm(weights / "merger.ln_q", c.width, c.epsilon)
        merged = c.width * config.merge**2
        self.merger = MLP(weights / "merger.mlp", merged, merged, "gelu", text_width, ("0", "2"))

    def __call__(self, ops: Ops, view: View) -> Tensor:
        c = self.config
        rows, columns = view.grid(c.tower.patch_size)
        # Patches go through the blocks sorted by window, so that each window is one run of rows.
        places = coordinates(rows, columns)
        windows = places // c.window @ [columns, 1]
        order = np.argsort(windows, kind="stable").astype(np.int32)
        angles = ops.rotary_angles(ops.tensor(places[order]), self.frequencies)
        windowed = Patches(np.unique(windows, return_counts=True)[1].tolist(), angles)
        whole = Patches([rows * columns], angles)

        x = ops.tensor(view.patches(c.tower.patch_size, c.frames))
        x = ops.gather_rows(ops.linear(x, self.patch_embedding), ops.tensor(order[:, None]))
        for i, block in enumerate(self.blocks):
            x = block(ops, x, whole if i in c.global_blocks else windowed)
        tokens = np.argsort(order).astype(np.int32)[squares(rows, columns, c.merge)]
        return self.merger(ops, ops.gather_rows(self.norm(ops, x), ops.tensor(tokens)))


def _block(c: TowerConfig, weights: Weights) -> TowerBlock:
    return TowerBlock(
        RMSNorm(weights / "norm1", c.width, c.epsilon),
        TowerAttention(weights / "attn", c.width, c.heads, out="proj", qkv=["qkv"]),
        RMSNorm(weights / "norm2", c.width, c.epsilon),
        GatedMLP(weights / "mlp", c.width, c.inner, c.activation, bias=True),
    )


def read_text(config: Settings) -> Settings:
    """Reads the decoder's settings, from the top level (the hub's form) and from `text_config`."""
    nested = config.section("text_config")
    text = config.overridden({k: v for k, v in nested.values.items() if v is not None})
    tied = any(s.get("tie_word_embeddings", False) for s in (config, nested))
    # A config that switches to another RoPE scaling often leaves mrope_section out.
    rope = USUAL_SECTIONS | dict(text.section("rope_parameters").values)
    fixed = {"model_type": "qwen2", "tie_word_embeddings": tied, "rope_parameters": rope}
    return text.with_defaults(TEXT_DEFAULTS, ["sliding_window"]).overridden(fixed)


def build(config: Settings, weights: Weights) -> Model:
    body = weights.first_of("model.language_model", "model")
    decoder = Transformer(read_text(config), body, head=weights)
    if decoder.position_axes != 3:
        raise ModelError(f"{config.origin}: mrope_section must have three parts")
    visual = weights.first_of("visual", "model.visual")
    return Model(decoder, VisionEncoder(VisionConfig.read(config), visual, decoder.width))
