"""Gemma 4's vision tower and its projection, and the model that joins all its parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import QKV
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import base_frequencies, grid_frequencies, read_tower_theta
from foveal.layers.tower import TowerConfig, average_pool
from foveal.media.spectrogram import Spectrogram
from foveal.media.views import Patching, View, coordinates, squares
from foveal.models.base import Model
from foveal.models.decoders.gemma4 import Gemma4
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.gemma4.audio import AudioConfig, AudioEncoder, optional_audio
from foveal.models.gemma4.clipped import ClippedLinear
from foveal.weights.source import Outputs, Weights, features

BUDGETS = 70, 140, 280, 560, 1120  # The model was trained with these limits on a view's tokens.
VISION_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10_240,
}


def read_vision(config: Settings) -> Settings:
    vision = config.section("vision_config").with_defaults(VISION_DEFAULTS)
    vision.require("attention_bias", False)
    vision.require("num_key_value_heads", vision.count("num_attention_heads"))
    renamed = {
        "hidden_act": vision.get("hidden_activation", "gelu_pytorch_tanh"),
        "layer_norm_eps": vision.positive("rms_norm_eps", 1e-6),
    }
    return vision.overridden(renamed)


class VisionBlock:
    def __init__(self, c: TowerConfig, weights: Weights, is_clipped: bool) -> None:
        def widening(
            scope: Weights, names: Sequence[str], total: int, own: range
        ) -> list[ClippedLinear]:
            matrices = (
                scope.stacked([Outputs(f"{n}.linear", total, [own])], c.width) for n in names
            )
            return [
                ClippedLinear(scope / n, m, is_clipped)
                for n, m in zip(names, matrices, strict=True)
            ]

        def narrowing(
            scope: Weights, total: int, own: range, is_spare: bool = False
        ) -> ClippedLinear:
            matrix = scope.by_inputs("linear", c.width, total, own, False, is_spare=is_spare)
            return ClippedLinear(scope, matrix, is_clipped)

        attention, mlp, self.config = weights / "self_attn", weights / "mlp", c
        heads, inner = weights.own_heads(c.heads, c.heads), weights.own_features(c.inner)
        own = features(heads.query, c.head_dim)
        self.qkv = widening(attention, QKV, c.width, own)
        self.out = narrowing(attention / "o_proj", c.width, own, heads.is_spare)
        self.gate, self.up = widening(mlp, ("gate_proj", "up_proj"), c.inner, inner)
        self.down = narrowing(mlp / "down_proj", c.inner, inner)
        self.head_norms = [RMSNorm(attention / f"{n}_norm", c.head_dim, c.epsilon) for n in "qk"]
        self.head_norms.append(RMSNorm.constant(weights.ops, c.head_dim, c.epsilon))
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            RMSNorm(weights / f"{name}_layernorm", c.width, c.epsilon)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor, patches: int) -> Tensor:
        size, normed = self.config.head_dim, self.before_attention(ops, x)
        q, k, v = (n(ops, p(ops, normed)) for p, n in zip(self.qkv, self.head_norms, strict=True))
        # One half of a head turns by the column, and the other by the row.
        q, k = (ops.rotary(each, angles, size, distance=size // 4) for each in (q, k))
        mixed = ops.ragged_attention(q, k, v, [patches], size, scale=1)
        x = self.after_attention(ops, self.out(ops, mixed), x)
        normed = self.before_mlp(ops, x)
        inner = ops.elementwise(
            self.gate(ops, normed), self.config.activation, self.up(ops, normed)
        )
        return self.after_mlp(ops, self.down(ops, inner), x)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision, tower, ops = read_vision(config), weights / "vision_tower", weights.ops
        self.config = c = TowerConfig.read(vision)
        if c.head_dim % 4:
            raise ModelError(
                f"{vision.origin}: a head of size {c.head_dim} cannot turn on two axes"
            )
        frequencies = base_frequencies(read_tower_theta(vision, 100), c.head_dim // 2)
        self.frequencies = ops.tensor(grid_frequencies(frequencies, frequencies))
        self.patch_embedding = tower.linear(
            "patch_embedder.input_proj", c.width, 3 * c.patch_size**2
        )
        self.pool = vision.count("pooling_kernel_size")
        shape = 2, vision.width("position_embedding_size"), c.width
        # No view has a longer side than a strip at the largest budget.
        tables = tower.array("patch_embedder.position_embedding_table", *shape)
        self.tables = [ops.tensor(table[: BUDGETS[-1] * self.pool].copy()) for table in tables]
        is_clipped, layers = vision.get("use_clipped_linears", False), tower / "encoder.layers"
        self.blocks = [VisionBlock(c, layers / i, is_clipped) for i in range(c.layers)]
        # The standardisation is one row of factors, and then one of addends.
        scale, shift = np.ones(c.width, np.float32), np.zeros(c.width, np.float32)
        if vision.get("standardize", False):
            scale, shift = tower.array("std_scale", c.width), tower.array("std_bias", c.width)
        self.affine = ops.tensor(
            np.hstack([scale * np.float32(c.width**0.5), -shift * scale])[None]
        )
        self.norm = RMSNorm.constant(ops, c.width, c.epsilon)
        self.projection = weights.linear("embed_vision.embedding_projection", text_width, c.width)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        size, width = self.config.patch_size, self.config.width
        places = coordinates(*view.grid(size))[:, ::-1]  # The column comes first.
        placed = learned_places(ops, self.tables, view.grid(size))
        patches = ops.patches(view, Patching(size, is_channels_last=True))
        x = ops.linear(patches, self.patch_embedding, residual=placed)
        angles = ops.rotary_angles(ops.tensor(places), self.frequencies)
        for block in self.blocks:
            x = block(ops, x, angles, len(places))
        groups = squares(*view.grid(size), self.pool)
        affine = ops.gather_rows(self.affine, ops.tensor(np.zeros((len(groups), 1), np.int32)))
        scale, shift = ops.split(affine, [width, width])
        x = ops.elementwise(average_pool(ops, x, groups), factor=scale, residual=shift)
        return ops.linear(self.norm(ops, x), self.projection)


def learned_places(ops: Ops, tables: Sequence[Tensor], grid: tuple[int, int]) -> Tensor:
    """For each patch, its column's row of the first table plus its row's of the second."""
    places = coordinates(*grid)
    column, row = (ops.gather_rows(t, ops.tensor(places[:, [1 - i]])) for i, t in enumerate(tables))
    return ops.elementwise(column, residual=row)


def build(config: Settings, weights: Weights) -> Model:
    def encode(ops: Ops, view: View | Spectrogram) -> Tensor:
        if isinstance(view, View):
            return see(ops, view)
        assert hear
        return hear(ops, view)

    parts = weights / "model"
    decoder = Transformer(
        read_text(config, is_tied=True), parts / "language_model", weights, Gemma4
    )
    see = VisionEncoder(config, parts, decoder.width)
    with optional_audio():
        audio = AudioConfig.of(config)
        hear = AudioEncoder(audio, parts, decoder.width) if audio else None
    if not hear:
        parts.skip("audio_tower.*")
        parts.skip("embed_audio.*")
    return Model(decoder, encode, two_way_tokens=BUDGETS[-1] * bool(decoder.config.two_way_types))
