"""Gemma 4's audio tower, a conformer, and its projection."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from foveal.backends.ops import Matrix, Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import QKV
from foveal.layers.mlp import read_activation
from foveal.layers.norm import RMSNorm
from foveal.layers.short_conv import OUTSIDE, Depthwise
from foveal.media.spectrogram import Spectrogram
from foveal.models.gemma4.clipped import ClippedLinear
from foveal.models.towers.subsampling import KERNEL, Subsampling, halved, sinusoids
from foveal.weights.precision import Role
from foveal.weights.source import Weights

HALVINGS = 2
PIECE_FRAMES = 25  # Of the subsampling's output.
EPSILON = 1e-6  # Most of the norms do not read the config's.
KEY_SCALE = math.log2(1 + math.e)


@contextmanager
def optional_audio() -> Iterator[None]:
    """Some uploads strip the audio tower, or change it, and are still good for all else."""
    try:
        yield
    except ModelError as error:
        remedy = """To load the model without audio, set hf_overrides to {"audio_config": null}"""
        raise ModelError(f"{error}. {remedy}") from error


class AudioConfig:
    def __init__(self, audio: Settings) -> None:
        self.width, heads = audio.width("hidden_size", 1024), audio.count("num_attention_heads", 8)
        self.outputs = audio.width("output_proj_dims", 1536)
        self.layers = audio.count("num_hidden_layers", 12)
        self.head_dim, self.taps = self.width // heads, audio.count("conv_kernel_size", 5)
        self.channels = audio.sizes("subsampling_conv_channels", [128, 32])
        self.window = audio.count("attention_context_left", 13) - 1  # A row's own key included.
        self.cap = audio.positive("attention_logit_cap", 50)
        self.residual_weight = audio.positive("residual_weight", 0.5)
        self.epsilon = audio.positive("rms_norm_eps", EPSILON)
        self.activation = read_activation(audio, "hidden_act", "silu")
        self.is_clipped = audio.get("use_clipped_linears", True)
        audio.require("attention_context_right", 0)
        audio.require("gradient_clipping", 1e10)
        # With other chunks, the reference's relative positions are not the distances between rows.
        is_aligned = audio.count("attention_chunk_size", 12) == self.window
        has_convolutions = len(self.channels) == HALVINGS and all(self.channels)
        if self.width % (2 * heads) or not (is_aligned and has_convolutions):
            raise ModelError(f"{audio.origin}: an audio tower of this shape is not supported")
        self.bins = self.channels[0]  # The reference takes the two to be equal.

    @classmethod
    def of(cls, config: Settings) -> "AudioConfig | None":
        """Audio's tokens look only backwards. The sizes whose images' look ahead have no audio."""
        looks_ahead = config.section("text_config").values.get("use_bidirectional_attention")
        has_audio = config.values.get("audio_config") is not None and not looks_ahead
        return cls(config.section("audio_config")) if has_audio else None

    def linear(self, weights: Weights, outputs: int, inputs: int) -> ClippedLinear:
        matrix = weights.linear("linear", outputs, inputs, role=Role.MLP)
        return ClippedLinear(weights, matrix, self.is_clipped)


class FeedForward:
    def __init__(self, c: AudioConfig, weights: Weights) -> None:
        self.activation = c.activation
        self.before = RMSNorm(weights / "pre_layer_norm", c.width, EPSILON)
        self.up = c.linear(weights / "ffw_layer_1", 4 * c.width, c.width)
        self.down = c.linear(weights / "ffw_layer_2", c.width, 4 * c.width)
        factors = weights.array("post_layer_norm.weight", c.width) * np.float32(c.residual_weight)
        self.after = RMSNorm.constant(weights.ops, c.width, EPSILON, factors)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        inner = ops.elementwise(self.up(ops, self.before(ops, x)), self.activation)
        return self.after(ops, self.down(ops, inner), x)


class LocalAttention:
    def __init__(self, c: AudioConfig, weights: Weights) -> None:
        self.config = c
        self.qkv = [c.linear(weights / name, c.width, c.width) for name in QKV]
        self.out = c.linear(weights / "post", c.width, c.width)
        self.relative = weights.linear("relative_k_proj", c.width, c.width)
        # The queries take the keys' scale too, and the relative keys, which have none, undo it.
        softplus = np.logaddexp(0, weights.array("per_dim_scale", c.head_dim))
        scales = softplus * np.float32(KEY_SCALE / math.log(2) / math.sqrt(c.head_dim))
        self.scales = weights.ops.tensor(np.tile(scales, (1, c.width // c.head_dim)))
        self.distances = weights.ops.tensor(sinusoids(c.window, c.width) / np.float32(KEY_SCALE))

    def __call__(self, ops: Ops, x: Tensor, rows: int) -> Tensor:
        q, k, v = (projection(ops, x) for projection in self.qkv)
        scales = ops.gather_rows(self.scales, ops.tensor(np.zeros((rows, 1), np.int32)))
        q, relative = ops.elementwise(q, factor=scales), ops.linear(self.distances, self.relative)
        c = self.config
        return self.out(ops, ops.local_attention(q, k, v, relative, c.head_dim, c.cap))


class LightConvolution:
    def __init__(self, c: AudioConfig, weights: Weights) -> None:
        self.config = c
        self.before = RMSNorm(weights / "pre_layer_norm", c.width, c.epsilon)
        self.start = c.linear(weights / "linear_start", 2 * c.width, c.width)
        kernel = weights.array("depthwise_conv1d.weight", c.width, 1, c.taps)[:, 0]
        self.convolve = Depthwise(weights.ops, kernel[:, ::-1])  # Tap d reads d rows back.
        self.norm = RMSNorm(weights / "conv_norm", c.width, c.epsilon)
        self.end = c.linear(weights / "linear_end", c.width, c.width)

    def __call__(self, ops: Ops, x: Tensor, rows: int) -> Tensor:
        c = self.config
        value, gate = ops.split(self.start(ops, self.before(ops, x)), [c.width] * 2)
        gated = ops.elementwise(gate, "sigmoid", factor=value)
        sources = np.arange(rows, dtype=np.int32) - np.arange(c.taps, dtype=np.int32)[:, None]
        total = self.convolve(ops, gated, sources.clip(min=OUTSIDE))
        mixed = self.end(ops, ops.elementwise(self.norm(ops, total), c.activation))
        return ops.elementwise(mixed, residual=x)


class ConformerBlock:
    def __init__(self, c: AudioConfig, weights: Weights) -> None:
        self.first, self.last = (FeedForward(c, weights / f"feed_forward{n}") for n in (1, 2))
        self.attention = LocalAttention(c, weights / "self_attn")
        self.convolution = LightConvolution(c, weights / "lconv1d")
        self.before_attention, self.after_attention, self.norm = (
            RMSNorm(weights / f"norm_{name}", c.width, EPSILON)
            for name in ("pre_attn", "post_attn", "out")
        )

    def __call__(self, ops: Ops, x: Tensor, rows: int) -> Tensor:
        x = self.first(ops, x)
        x = self.after_attention(ops, self.attention(ops, self.before_attention(ops, x), rows), x)
        return self.norm(ops, self.last(ops, self.convolution(ops, x, rows)))


class AudioEncoder:
    def __init__(self, c: AudioConfig, weights: Weights, text_width: int) -> None:
        def convolve(kernel: Matrix, scale: Tensor, shift: Tensor, ops: Ops, x: Tensor) -> Tensor:
            x = ops.layer_norm(ops.linear(x, kernel), scale, shift, c.epsilon)
            return ops.elementwise(x, bounds=(0, math.inf))

        tower, layers = weights / "audio_tower", []
        front = tower / "subsample_conv_projection"
        for number, (inputs, outputs) in enumerate(zip([1, *c.channels], c.channels, strict=False)):
            own, shift = front / f"layer{number}", weights.ops.tensor(np.zeros(outputs, np.float32))
            kernel = own.linear("conv", outputs, (inputs, *KERNEL))
            layers.append(partial(convolve, kernel, own.vector("norm.weight", outputs), shift))
        self.subsampling = Subsampling(layers, c.channels, is_time_first=True)
        features = halved(c.bins, HALVINGS) * c.channels[-1]
        self.embedding = front.linear("input_proj_linear", c.width, features)
        self.blocks = [ConformerBlock(c, tower / "layers" / i) for i in range(c.layers)]
        self.output = tower.linear("output_proj", c.outputs, c.width, bias=True)
        self.norm = RMSNorm.constant(weights.ops, c.outputs, c.epsilon)
        self.projection = weights.linear("embed_audio.embedding_projection", text_width, c.outputs)

    def __call__(self, ops: Ops, view: Spectrogram) -> Tensor:
        frames = range(halved(len(view.features), HALVINGS))
        pieces = [(view.features, frames[at : at + PIECE_FRAMES]) for at in frames[::PIECE_FRAMES]]
        x = ops.linear(self.subsampling(ops, pieces), self.embedding)
        for block in self.blocks:
            x = block(ops, x, len(frames))
        return ops.linear(self.norm(ops, ops.linear(x, self.output)), self.projection)
