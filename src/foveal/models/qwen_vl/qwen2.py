"""Qwen2-VL, and Qwen2.5-VL, most of whose tower's blocks attend within windows."""

from typing import Any

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches
from foveal.layers.mlp import MLP, GatedMLP
from foveal.layers.norm import RMSNorm
from foveal.layers.tower import TowerConfig
from foveal.media.views import View, coordinates, squares
from foveal.models.base import Model
from foveal.models.decoders.qwen import with_sections
from foveal.models.decoders.transformer import Transformer, read_flat_text
from foveal.models.towers.dynamic import DynamicConfig, DynamicTower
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


class Tower(DynamicTower):
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        super().__init__(self.read(config), weights, bias=False)
        c = self.config.tower
        self.norm = self.Norm(weights / "merger.ln_q", c.width, c.epsilon)
        merged = c.width * self.config.merge**2
        self.merger = MLP(weights / "merger.mlp", merged, merged, "gelu", text_width, ("0", "2"))

    @staticmethod
    def read(config: Settings) -> DynamicConfig:
        """Here the config's `hidden_size` is the width of the output."""
        vision = config.section("vision_config")
        width = vision.width("embed_dim", 1280)
        inner = int(width * vision.positive("mlp_ratio", 4))
        vision = vision.overridden({"hidden_size": width, "intermediate_size": inner})
        return DynamicConfig.read(
            vision, {"depth": 32, "patch_size": 14, "hidden_act": "quick_gelu"}
        )

    def __call__(self, ops: Ops, view: View) -> Tensor:
        x, patches = self.embed(ops, view), self.patches(ops, view)
        for block in self.blocks:
            x = block(ops, x, patches)
        return self.merger(ops, ops.gather_rows(self.norm(ops, x), self.squares(ops, view)))


class WindowedTower(Tower):
    Norm = RMSNorm

    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision, c = config.section("vision_config"), self.read(config)
        self.window = vision.size("window_size", 112) // (c.merge * c.tower.patch_size) * c.merge
        if not self.window:
            raise ModelError(f"{vision.origin}: window_size is smaller than one token's patches")
        self.global_blocks = vision.sizes("fullatt_block_indexes", [7, 15, 23, 31])
        super().__init__(config, weights, text_width)

    @staticmethod
    def read(config: Settings) -> DynamicConfig:
        sizes = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
        return DynamicConfig.read(config.section("vision_config"), {**sizes, "hidden_act": "silu"})

    def __call__(self, ops: Ops, view: View) -> Tensor:
        rows, columns = self.grid(view)
        # Patches go through the blocks sorted by window, so that each window is one run of rows.
        places = coordinates(rows, columns)
        windows = places // self.window @ [columns, 1]
        order = np.argsort(windows, kind="stable").astype(np.int32)
        angles = ops.rotary_angles(ops.tensor(places[order]), self.angles.frequencies)
        windowed = Patches(np.unique(windows, return_counts=True)[1].tolist(), angles)
        whole = Patches([rows * columns], angles)

        x = ops.gather_rows(self.embed(ops, view), ops.tensor(order[:, None]))
        for i, block in enumerate(self.blocks):
            x = block(ops, x, whole if i in self.global_blocks else windowed)
        tokens = np.argsort(order).astype(np.int32)[squares(rows, columns, self.config.merge)]
        return self.merger(ops, ops.gather_rows(self.norm(ops, x), ops.tensor(tokens)))

    def mlp(self, c: TowerConfig, weights: Weights) -> MLP:
        return GatedMLP(weights, c.width, c.inner, c.activation, bias=True)


def read_text(config: Settings) -> Settings:
    text = read_flat_text(config).with_defaults(TEXT_DEFAULTS, ["sliding_window"])
    return with_sections(text.overridden({"model_type": "qwen2"}), [16, 24, 24])


def build(tower: type[Tower], config: Settings, weights: Weights) -> Model:
    body = weights.first_of("model.language_model", "model")
    decoder = Transformer(read_text(config), body, head=weights)
    if decoder.position_axes != 3:
        raise ModelError(f"{config.origin}: mrope_section must have three parts")
    return Model(decoder, tower(config, weights.first_of("visual", "model.visual"), decoder.width))
