"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to it."""

import numpy as np

from foveal.backends.ops import Ops, Paging, Scoring, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import (
    LOOKAHEAD,
    CausalAttention,
    CrossAttention,
    Patches,
    TowerAttention,
)
from foveal.layers.block import Block, LayerCache, Step
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.layers.tower import TowerBlock
from foveal.media.spectrogram import Spectrogram
from foveal.models.base import Model, TokenInput, later_rows
from foveal.weights.precision import Role
from foveal.weights.source import Heads, Weights

EPSILON = 1e-5
QKV_BIAS = True, False, True
TAPS, STRIDE = 3, 2  # Both convolutions have three taps, and the second halves the frames.


class Half:
    """The shape of the encoder or of the decoder, and the layers that both have."""

    def __init__(self, config: Settings, name: str) -> None:
        self.width, self.inner = config.width("d_model"), config.width(f"{name}_ffn_dim")
        self.layers, heads = config.count(f"{name}_layers"), config.count(f"{name}_attention_heads")
        if self.width % (2 * heads):
            raise ModelError(
                f"{config.origin}: {heads} heads in a width of {self.width} cannot work"
            )
        self.heads = Heads(heads, heads, self.width // heads)
        self.activation = read_activation(config, "activation_function", "gelu")

    def norm(self, weights: Weights) -> LayerNorm:
        return LayerNorm(weights, self.width, EPSILON)

    def mlp(self, weights: Weights) -> MLP:
        return MLP(weights, self.width, self.inner, self.activation)


class Encoder:
    def __init__(self, config: Settings, weights: Weights) -> None:
        c, bins = Half(config, "encoder"), config.count("num_mel_bins")
        self.width, self.tokens = c.width, config.width("max_source_positions")
        self.conv1 = weights.linear("conv1", c.width, (bins, TAPS), bias=True)
        self.conv2 = weights.linear("conv2", c.width, (c.width, TAPS), bias=True)
        positions = weights.array("embed_positions.weight", self.tokens, c.width)
        self.positions = weights.ops.tensor(positions)
        self.blocks = [
            TowerBlock(
                c.norm(own / "self_attn_layer_norm"),
                TowerAttention(
                    own / "self_attn", c.width, c.heads.query, "out_proj", bias=QKV_BIAS
                ),
                c.norm(own / "final_layer_norm"),
                c.mlp(own),
            )
            for own in (weights / "layers" / i for i in range(c.layers))
        ]
        self.norm = c.norm(weights / "layer_norm")

    def __call__(self, ops: Ops, view: Spectrogram) -> Tensor:
        def taps(x: Tensor, outputs: int, stride: int) -> Tensor:
            rows = stride * np.arange(outputs)[:, None] + np.arange(TAPS)
            return ops.gather_rows(x, ops.tensor(rows.astype(np.int32)), interleaves=True)

        # The first convolution makes one more row in front, which becomes the second's padding.
        x = ops.tensor(np.pad(view.features, ((2, 1), (0, 0))))
        x = ops.linear(taps(x, 1 + len(view.features), 1), self.conv1, "gelu")
        first, zeros = np.zeros(1, np.int32), np.zeros((1, self.width), np.float32)
        ops.scatter_rows(x, ops.tensor(first), ops.tensor(zeros))
        x = ops.linear(taps(x, self.tokens, STRIDE), self.conv2, "gelu", self.positions)
        for block in self.blocks:
            x = block(ops, x, Patches([self.tokens]))
        return self.norm(ops, x)


class DecoderLayer:
    def __init__(self, c: Half, weights: Weights, layer: int, encoder_tokens: int) -> None:
        shape, scoring = (c.width, c.heads, layer), Scoring(c.heads.size**-0.5)
        self.norm = c.norm(weights / "self_attn_layer_norm")
        self.attention = CausalAttention(
            weights / "self_attn", *shape, scoring, QKV_BIAS, out_bias=True, out="out_proj"
        )
        self.cross_attention = CrossAttention(
            weights / "encoder_attn", *shape, encoder_tokens, QKV_BIAS, out="out_proj"
        )
        self.rest = Block(
            c.norm(weights / "encoder_attn_layer_norm"),
            self.cross_attention,
            c.norm(weights / "final_layer_norm"),
            c.mlp(weights),
        )

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        x = self.attention(ops, self.norm(ops, x), step._replace(kept_rows=None), residual=x)
        return self.rest(ops, x, step)


class Decoder:
    position_axes = 1

    def __init__(self, config: Settings, body: Weights, head: Weights, encoder_tokens: int) -> None:
        c, length = Half(config, "decoder"), config.width("max_target_positions")
        if length > encoder_tokens:
            raise ModelError(f"{config.origin}: max_target_positions exceeds max_source_positions")
        self.width, self.vocab_size = c.width, config.width("vocab_size")
        self.context_length = self.default_length = length
        self.flops_per_token = 4.0 * c.layers * c.width * (3 * c.width + c.inner + encoder_tokens)
        is_tied = config.get("tie_word_embeddings", True)
        is_tied = is_tied and body.tie("embed_tokens", head, "proj_out")
        self.embeddings = self.head = body.vocabulary("embed_tokens", self.vocab_size, c.width)
        if not is_tied:
            self.head = head.vocabulary("proj_out", self.vocab_size, c.width, Role.HEAD)
        self.positions = body.ops.tensor(body.array("embed_positions.weight", length, c.width))
        self.layers = [
            DecoderLayer(c, body / "layers" / i, i, encoder_tokens) for i in range(c.layers)
        ]
        self.norm = c.norm(body / "layer_norm")
        self.cache_specs: list[LayerCache] = [
            *(layer.attention.cache_spec for layer in self.layers),
            *(layer.cross_attention.cache_spec for layer in self.layers),
        ]

    def set_max_length(self, ops: Ops, length: int) -> None:
        pass

    def store_encoded(self, ops: Ops, encoded: Tensor, paging: Paging) -> None:
        for layer in self.layers:
            layer.cross_attention.store(ops, encoded, paging)

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids)

    def __call__(
        self,
        ops: Ops,
        hidden: Tensor,
        positions: Tensor,
        paging: Paging,
        kept_rows: Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        hidden = ops.elementwise(hidden, residual=ops.gather_rows(self.positions, positions))
        for layer in self.layers:
            kept = kept_rows if layer is self.layers[-1] else None
            hidden = layer(ops, hidden, Step(None, paging, inputs, kept))
        return hidden

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(ops, hidden), self.head)


def build(config: Settings, weights: Weights) -> Model:
    config.require("scale_embedding", False)
    body = weights / "model"
    encoder = Encoder(config, body / "encoder")
    decoder = Decoder(config, (body / "decoder").of_decoder(), weights, encoder.tokens)
    return Model(decoder, encoder, {LOOKAHEAD: TokenInput(1, later_rows, reads_ids=False)})
