"""Qwen3-ASR: strided convolutions and a windowed encoder, before Qwen3."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from foveal.backends.ops import Matrix, Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.layers.tower import TowerBlock
from foveal.media.audio import SAMPLE_RATE
from foveal.media.spectrogram import HOP, WHISPER_SETTINGS, Spectrogram, whisper_features
from foveal.models.base import Family, Model
from foveal.models.decoders.qwen import Qwen3
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.files import ModelFiles
from foveal.models.languages import LANGUAGE_NAMES
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.speech_recipe import SpeechRecipe
from foveal.models.towers.subsampling import KERNEL, Subsampling, halved, sinusoids
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights

HALVINGS, EPSILON = 3, 1e-5
CHUNK = 100  # The convolutions see this many frames at a time, and positions restart with each.
CHUNK_TOKENS = halved(CHUNK, HALVINGS)
VIEW_WINDOWS = 4  # Windows are independent. A view has several, so that its products are larger.
TEXT_TOKEN = "<asr_text>"
# The three axes of every position are equal, which makes plain RoPE.
ONE_AXIS = dict.fromkeys(("mrope_section", "mrope_interleaved", "interleaved"))


def thinker(config: Settings) -> Settings:
    """Qwen's own checkpoints nest what transformers' have at the top."""
    return config.section("thinker_config") if "thinker_config" in config.values else config


def read_audio(config: Settings) -> Settings:
    audio = thinker(config).section("audio_config")
    audio.require("n_window", CHUNK // 2)
    return audio


def window_chunks(audio: Settings) -> int:
    """Attention stays within this many chunks."""
    return max(audio.width("n_window_infer", 800) // CHUNK, 1)


def token_count(frames: int) -> int:
    return frames // CHUNK * CHUNK_TOKENS + halved(frames % CHUNK, HALVINGS)


class AudioEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        audio, tower = read_audio(config), weights / "audio_tower"
        width, inner = audio.width("d_model", 1024), audio.width("encoder_ffn_dim", 4096)
        heads = audio.count("num_attention_heads", audio.count("encoder_attention_heads", 16))
        if width % (2 * heads):
            raise ModelError(f"{audio.origin}: {heads} heads in a width of {width} cannot work")
        activation = read_activation(audio, "activation_function", "gelu")
        channels = audio.width("downsample_hidden_size", 480)
        kernels = [
            tower.linear(f"conv2d{n + 1}", channels, (channels if n else 1, *KERNEL), bias=True)
            for n in range(HALVINGS)
        ]
        layers = [partial(_convolve, kernel) for kernel in kernels]
        self.subsampling = Subsampling(layers, [channels] * HALVINGS, is_time_first=False)
        bins = halved(audio.count("num_mel_bins", 128), HALVINGS)
        self.embedding = tower.linear("conv_out", width, channels * bins)
        self.positions = sinusoids(CHUNK_TOKENS, width)
        self.window = window_chunks(audio) * CHUNK_TOKENS
        self.blocks = [
            TowerBlock(
                LayerNorm(own / "self_attn_layer_norm", width, EPSILON),
                TowerAttention(own / "self_attn", width, heads, "out_proj"),
                LayerNorm(own / "final_layer_norm", width, EPSILON),
                MLP(own, width, inner, activation),
            )
            for own in (tower / "layers" / i for i in range(audio.count("encoder_layers", 24)))
        ]
        self.norm = LayerNorm(tower / "ln_post", width, EPSILON)
        names = "multi_modal_projector.linear_1", "multi_modal_projector.linear_2"
        if thinker(config) is not config:
            names = "audio_tower.proj1", "audio_tower.proj2"
        self.projector = MLP(weights, width, width, activation, text_width, names)

    def __call__(self, ops: Ops, view: Spectrogram) -> Tensor:
        chunks = np.split(view.features, range(CHUNK, len(view.features), CHUNK))
        pieces = [
            (np.pad(chunk, ((0, CHUNK - len(chunk)), (0, 0))), range(token_count(len(chunk))))
            for chunk in chunks
        ]
        tokens = range(token_count(len(view.features)))
        positions = ops.tensor(self.positions[np.array(tokens) % CHUNK_TOKENS])
        x = ops.linear(self.subsampling(ops, pieces), self.embedding, residual=positions)
        windows = Patches([len(tokens[at : at + self.window]) for at in tokens[:: self.window]])
        for block in self.blocks:
            x = block(ops, x, windows)
        return self.projector(ops, self.norm(ops, x))


def _convolve(kernel: Matrix, ops: Ops, x: Tensor) -> Tensor:
    return ops.linear(x, kernel, "gelu")


def build(config: Settings, weights: Weights) -> Model:
    text = read_text(thinker(config))
    text = text.overridden(
        {k: ONE_AXIS for k in ("rope_scaling", "rope_parameters") if text.values.get(k)}
    )
    if thinker(config) is config:
        own, body, head = weights / "model", weights / "model.language_model", weights
    else:
        own, body, head = weights / "thinker", weights / "thinker.model", weights / "thinker"
    decoder = Transformer(text, body, head, Qwen3)
    return Model(decoder, AudioEncoder(config, own, decoder.width))


class Qwen3AsrProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        audio = read_audio(files.config)
        self._bins = audio.count("num_mel_bins", 128)
        self._view_frames = VIEW_WINDOWS * window_chunks(audio) * CHUNK
        settings = files.feature_extractor(WHISPER_SETTINGS | {"feature_size": self._bins})
        self._least_samples = max(settings.get("min_length", SAMPLE_RATE // 2), HOP)
        self._slot = files.token("audio_token_id", default="<|audio_pad|>")
        wrapped = f"<|audio_start|>{self._slot}<|audio_end|>"
        self.placeholders = {"audio": Placeholder(self._slot, wrapped=wrapped)}
        self.speech = SpeechRecipe(self._prompt, LANGUAGE_NAMES, TEXT_TOKEN)

    def process_audio(self, samples: Floats, options: Any) -> Item:
        features = whisper_features(samples, self._bins, self._least_samples)
        cuts = range(self._view_frames, len(features), self._view_frames)
        return self._item([*map(Spectrogram, np.split(features, cuts))])

    def dummy_audio(self, options: Any, length: int | None) -> Item:
        frames = range(max(length or self._view_frames * HOP, self._least_samples) // HOP)
        views = (frames[at : at + self._view_frames] for at in frames[:: self._view_frames])
        return self._item([Spectrogram.blank(len(view), self._bins) for view in views])

    def _item(self, views: Sequence[Spectrogram]) -> Item:
        return Item(self._slot * sum(token_count(len(v.features)) for v in views), tuple(views))

    def _prompt(self, language: str | None, translates: bool, hint: str) -> str:
        """An answer begins with its language, so a prompt that does too settles it."""
        opening = f"language {LANGUAGE_NAMES[language]}{TEXT_TOKEN}" if language else ""
        return (
            f"<|im_start|>system\n{hint}<|im_end|>\n"
            f"<|im_start|>user\n{self.placeholders['audio'].wrapped}<|im_end|>\n"
            f"<|im_start|>assistant\n{opening}"
        )


FAMILY = Family(build, Qwen3AsrProcessor, ("<|im_end|>", "<|endoftext|>"))
