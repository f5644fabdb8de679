"""InternVL's tower and projector, under the authors' names or under transformers'."""

from typing import Any, NamedTuple

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import QKV, Patches, TowerAttention
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.layers.tower import TowerConfig
from foveal.media.views import Patching, View, squares
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.towers.clip import patches_per_side
from foveal.weights.source import Heads, Weights

VISION_DEFAULTS: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}
# Variants that Foveal does not implement, and the values that ask for none of them.
PLAIN = {
    "ps_version": "v2",
    "select_layer": -1,
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "default",
    "pad2square": False,
}


class Names(NamedTuple):
    embeddings: tuple[str, str, str]  # Of the patches, the positions and the class token.
    layers: str
    norms: tuple[str, str]
    attention: str
    qkv: tuple[str, ...]
    out: str
    scales: tuple[str, str]
    projector: tuple[str, str, str]


AUTHORS = Names(
    ("patch_embedding", "position_embedding", "class_embedding"),
    *("layers", ("norm1", "norm2"), "attn", ("qkv",), "proj", ("ls1", "ls2"), ("0", "1", "3")),
)
TRANSFORMERS = Names(
    ("patch_embeddings.projection", "position_embeddings", "cls_token"),
    *("layer", ("layernorm_before", "layernorm_after"), "attention", QKV, "projection_layer"),
    *(("lambda_1", "lambda_2"), ("layer_norm", "linear_1", "linear_2")),
)


def is_original(config: Settings) -> bool:
    return "llm_config" in config.values


def read_vision(config: Settings) -> tuple[Settings, int]:
    """Returns the tower's settings, and the side of the patch square that becomes one token."""
    for key, plain in PLAIN.items():
        config.require(key, plain)
    config.require("downsample_ratio", 0.25, 0.5, 1)
    vision = config.section("vision_config").with_defaults(VISION_DEFAULTS)
    vision.require("use_absolute_position_embeddings", True)
    vision.require("use_mean_pooling", True)
    vision.require("use_moe", False)
    vision.require("norm_type", "layer_norm", "rms_norm")
    for key in ("image_size", "patch_size"):
        if isinstance(vision.values[key], list):  # transformers gives the height and the width.
            vision.require(key, vision.values[key][:1] * 2)
            vision = vision.overridden({key: max(vision.sizes(key, []), default=0)})
    if is_original(config):
        config.require("force_image_size", vision.count("image_size"))
        same = {
            "attention_bias": vision.get("qkv_bias", False),
            "use_qk_norm": vision.get("qk_normalization", True),
            "norm_type": vision.get("norm_type", "rms_norm"),
        }
        vision = vision.overridden(same)
    factor = round(1 / config.positive("downsample_ratio", 0.5))
    if patches_per_side(vision) % factor:
        raise ModelError(f"{config.origin}: downsample_ratio does not divide the tower's patches")
    return vision, factor


class ScaledBlock:
    """Each branch is scaled, channel by channel, before it is added."""

    def __init__(self, vision: Settings, weights: Weights, names: Names) -> None:
        c, scope = TowerConfig.read(vision), weights / names.attention
        norm = RMSNorm if vision.get("norm_type", "") == "rms_norm" else LayerNorm
        self.norms = [norm(weights / name, c.width, c.epsilon) for name in names.norms]
        biases = vision.get("attention_bias", False)
        self.attention = TowerAttention(
            scope, c.width, c.heads, names.out, names.qkv, biases, out_bias=True
        )
        if vision.get("use_qk_norm", False):
            heads = Heads(c.heads, c.heads, c.head_dim)
            self.attention.q_norm = RMSNorm.over_heads(scope / "q_norm", heads, "query", c.epsilon)
            self.attention.k_norm = RMSNorm.over_heads(scope / "k_norm", heads, "kv", c.epsilon)
        self.mlp = MLP(weights / "mlp", c.width, c.inner, c.activation)
        self.scales = [weights.ops.tensor(weights.array(n, c.width)[None]) for n in names.scales]

    def __call__(self, ops: Ops, x: Tensor, patches: Patches) -> Tensor:
        mixed = self.attention(ops, self.norms[0](ops, x), patches)
        x = ops.elementwise(mixed, factor=self.scales[0], residual=x)
        changed = self.mlp(ops, self.norms[1](ops, x))
        return ops.elementwise(changed, factor=self.scales[1], residual=x)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        (vision, factor), ops = read_vision(config), weights.ops
        c, side = TowerConfig.read(vision), patches_per_side(vision)
        names = AUTHORS if is_original(config) else TRANSFORMERS
        tower = weights.first_of("vision_model", "vision_tower", "model.vision_tower")
        scope, (patch, positions, first) = tower / "embeddings", names.embeddings
        scope.skip("mask_token")
        self.patching, self.rows = Patching(c.patch_size, blank_rows=1), 1 + side**2
        self.patch_embedding = scope.linear(patch, c.width, (3, c.patch_size, c.patch_size))
        # The class token is a zero patch, plus its row of the table. The other rows hold the bias.
        [table] = scope.array(positions, 1, self.rows, c.width)
        table[0] += scope.array(first, 1, 1, c.width)[0, 0]
        table[1:] += scope.array(f"{patch}.bias", c.width)
        self.table = ops.tensor(table)
        layers = tower / "encoder" / names.layers
        self.blocks = [ScaledBlock(vision, layers / i, names) for i in range(c.layers)]
        self.squares = ops.tensor(squares(side, side, factor) + np.int32(1))

        scope = weights.first_of("mlp1", "multi_modal_projector", "model.multi_modal_projector")
        width = c.width * factor**2
        activation = read_activation(config, "projector_hidden_act", "gelu")
        self.norm = LayerNorm(scope / names.projector[0], width, 1e-5)
        self.projector = MLP(scope, width, text_width, activation, text_width, names.projector[1:])

    def __call__(self, ops: Ops, view: View) -> Tensor:
        x = ops.linear(ops.patches(view, self.patching), self.patch_embedding, residual=self.table)
        for block in self.blocks:
            x = block(ops, x, Patches([self.rows]))
        return self.projector(ops, self.norm(ops, ops.gather_rows(x, self.squares)))


def build(config: Settings, weights: Weights) -> Model:
    text = config.section("llm_config") if is_original(config) else read_text(config)
    for key in ("rope_scaling", "rope_parameters"):
        rope = text.section(key)
        if rope.get("rope_type", rope.get("type", "")) == "dynamic":
            # It acts only beyond max_position_embeddings, which no request reaches.
            text = text.overridden({key: {"rope_type": "default", "type": None, "factor": None}})
    body = weights.first_of("language_model.model", "model.language_model")
    head = weights / "language_model" if body.prefix.startswith("language_model") else weights
    decoder = Transformer(text.with_defaults({"model_type": "qwen2"}), body, head)
    return Model(decoder, VisionEncoder(config, weights, decoder.width))
