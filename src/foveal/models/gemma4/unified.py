"""Gemma 4 12B, which has no towers: patches and samples go straight into the decoder."""

import math

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.hub.settings import Settings
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.media.audio import SAMPLE_RATE
from foveal.media.spectrogram import Spectrogram
from foveal.media.views import Normalization, Patching, View
from foveal.models.base import Family, Model
from foveal.models.decoders.gemma4 import Gemma4Unified
from foveal.models.decoders.transformer import GEMMA4, Transformer, read_text
from foveal.models.files import ModelFiles
from foveal.models.gemma4.clips import Clips
from foveal.models.gemma4.model import BUDGETS, learned_places
from foveal.models.gemma4.processor import UNIT_RANGE, Gemma4Processor
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights

EPSILON = 1e-5  # Of the layer norms.


def samples_per_token(config: Settings) -> int:
    """It is 0 for a checkpoint that does not hear."""
    audio = config.section("audio_config")
    return audio.width("audio_embed_dim", 640) if config.values.get("audio_config") else 0


class RawClips(Clips):
    """A token's features are its samples."""

    def __init__(self, files: ModelFiles, width: int) -> None:
        files.feature_extractor({"sampling_rate": SAMPLE_RATE, "audio_samples_per_token": width})
        super().__init__(files, width)

    def _frames(self, length: int) -> int:
        return math.ceil(length / self._width)

    def _tokens(self, frames: int) -> int:
        return frames

    def _features(self, clip: Floats) -> Spectrogram:
        return Spectrogram(np.pad(clip, (0, -len(clip) % self._width)).reshape(-1, self._width))


class Processor(Gemma4Processor):
    def _read_clips(self, files: ModelFiles) -> Clips | None:
        return RawClips(files, width) if (width := samples_per_token(files.config)) else None

    def _read_normalization(self, files: ModelFiles) -> Normalization:
        return files.normalization(UNIT_RANGE)


class Projection:
    def __init__(self, config: Settings, weights: Weights, width: int, outputs: int) -> None:
        self.norm = RMSNorm.constant(weights.ops, width, config.positive("rms_norm_eps", 1e-6))
        self.matrix = weights.linear("embedding_projection", outputs, width)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(self.norm(ops, x), self.matrix)


class Embedders:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision = config.section("vision_config")
        own = weights.first_of("vision_embedder", "embed_vision")
        size = vision.count("patch_size", 16) * vision.count("pooling_kernel_size", 3)
        width = vision.width("mm_embed_dim", 3840)
        self.patching = Patching(size, is_channels_last=True)
        self.pixel_norm = LayerNorm(own / "patch_ln1", 3 * size**2, EPSILON)
        self.dense = own.linear("patch_dense", width, 3 * size**2, bias=True)
        self.patch_norm = LayerNorm(own / "patch_ln2", width, EPSILON)
        vision.require("mm_posemb_size", BUDGETS[-1])
        table = own.array("pos_embedding", BUDGETS[-1], 2, width)
        self.tables = [weights.ops.tensor(table[:, axis].copy()) for axis in (0, 1)]
        self.placed_norm = LayerNorm(own / "pos_norm", width, EPSILON)
        scope = weights.first_of("embed_vision.multimodal_embedder", "embed_vision")
        self.see = Projection(vision, scope, width, text_width)
        scope = weights / "embed_audio"
        if samples := samples_per_token(config):
            self.hear = Projection(config.section("audio_config"), scope, samples, text_width)
        scope.skip("*")

    def __call__(self, ops: Ops, view: View | Spectrogram) -> Tensor:
        if isinstance(view, Spectrogram):
            return self.hear(ops, ops.tensor(np.ascontiguousarray(view.features)))
        x = ops.linear(self.pixel_norm(ops, ops.patches(view, self.patching)), self.dense)
        places = learned_places(ops, self.tables, view.grid(self.patching.size))
        return self.see(ops, self.placed_norm(ops, self.patch_norm(ops, x, residual=places)))


def build(config: Settings, weights: Weights) -> Model:
    parts, text = weights / "model", read_text(config, is_tied=True)
    decoder = Transformer(text, parts / "language_model", weights, Gemma4Unified)
    two_way_tokens = BUDGETS[-1] * bool(decoder.config.two_way_types)
    return Model(decoder, Embedders(config, parts, decoder.width), two_way_tokens=two_way_tokens)


FAMILY = Family(build, Processor, GEMMA4.stop_tokens, splits_reasoning=True)
