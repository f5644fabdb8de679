"""What every kind of mmproj has."""

import math
import re
from collections.abc import Mapping

import numpy as np

from foveal.weights.gguf.header import Header, Strings
from foveal.weights.gguf.text_config import Config
from foveal.weights.gguf.text_tensors import Tensors, renamed
from foveal.weights.gguf.views import computed, joined, loadable
from foveal.weights.quant.layers import Stored

BLOCK = re.compile(r"v\.blk\.(\d{1,6})\.(.*)")
AUDIO = ("a.", "mm.a.")
PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
# The keys under `clip.vision` that any mmproj may have. An unknown one may change the mathematics.
KEYS = (
    *("projector_type", "image_size", "patch_size", "image_mean", "image_std", "block_count"),
    *("embedding_length", "feed_forward_length", "projection_dim", "attention.head_count"),
    *("attention.head_count_kv", "attention.head_dim", "attention.layer_norm_epsilon"),
)
SCALE, EDGE, MERGE = "projector.scale_factor", "preproc_image_size", "spatial_merge_size"
PIXELS = ("image_min_pixels", "image_max_pixels")
TILES = ("preproc_min_tiles", "preproc_max_tiles")
FILTER, FILTERS = "image_resize_algo", {"lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's.


def attention(scope: str, out: str) -> dict[str, str]:
    return {f"attn_{part}": f"{scope}.{part}_proj" for part in "qkv"} | {
        "attn_out": f"{scope}.{out}"
    }


def gated(scope: str) -> dict[str, str]:
    return {f"ffn_{part}": f"{scope}.{part}_proj" for part in ("gate", "up", "down")}


def under(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours: f"{prefix}.{theirs}" for ours, theirs in names.items()}


class Tower:
    # By the GGUF architecture of the decoder, the class that runs both.
    architectures: Mapping[str, str]
    image_tokens: tuple[str, ...]  # The vocabulary must have one of these.
    body = "model.language_model"
    blocks: str
    block_names: Mapping[str, str]
    names: Mapping[str, str]
    keys: tuple[str, ...] = ()  # Beside KEYS.
    has_blocks = True

    def __init__(self, header: Header, text: Config, vocabulary: Strings) -> None:
        self.vocabulary = vocabulary
        self.header, self.own, self.text = header, header.section("clip.vision"), text
        self.own.require_only([*KEYS, *self.keys])
        self.width, self.patch = self.own.size("embedding_length"), self.own.size("patch_size")
        self.image_token = next((token for token in self.image_tokens if token in vocabulary), None)
        self.stored: Tensors = {n: t for n, t in header.tensors.items() if not n.startswith(AUDIO)}
        up, down = (f"v.blk.0.ffn_{part}.weight" for part in ("up", "down"))
        if self.has_blocks and header.shape(up)[0] < header.shape(down)[0]:
            # Early converters swapped the two names.
            swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.stored = {
                re.sub(r"ffn_(up|down)", lambda part: swaps[part[0]], name): tensor
                for name, tensor in self.stored.items()
            }

    def fits(self, decoder: Header) -> bool:
        name = decoder.metadata["general.architecture"]
        taps = decoder.section(name).get("n_deepstack_layers", 0)
        return (
            name in self.architectures
            and self.image_token is not None
            and self.own.get("projection_dim", 0) in (0, self.text["hidden_size"])
            and sum(self.own.get("is_deepstack_layers", list[bool]())) == taps
        )

    def config(self, architecture: str) -> Config:
        return {
            "architectures": [self.architectures[architecture]],
            "text_config": self.text,
            "vision_config": self.vision(),
            "tie_word_embeddings": self.text["tie_word_embeddings"],
        } | self.connector()

    def vision(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.stored["v.blk.0.ffn_up.weight"].shape[0],
            "num_hidden_layers": self.own.size("block_count"),
            "num_attention_heads": self.own.size("attention.head_count"),
            "image_size": self.own.size("image_size", 224),
            "patch_size": self.patch,
        }

    def connector(self) -> Config:
        return {}

    def processor(self) -> Config:
        """processor_config.json, with the settings for images and videos inside it."""
        return {"image_processor": self.normalization() | self.images()}

    def normalization(self) -> Config:
        return {key: [*self.own.numbers(key, 3)] for key in ("image_mean", "image_std")}

    def images(self) -> Config:
        return {}

    def pixel_limits(self, *usual: int) -> Config:
        least, most = map(self.own.size, PIXELS, usual)
        return {"size": {"shortest_edge": least, "longest_edge": most}}

    def resampling(self) -> Config:
        self.own.require(FILTER, *FILTERS)
        return {"resample": FILTERS.get(self.own.get(FILTER, ""))}

    def flatten_channels_last(self, tensors: Tensors) -> None:
        """The converter makes a convolution of a linear layer on patches."""
        width, *kernel = self.header.shape(PATCHES)
        shape = width, math.prod(kernel)
        tensors[PATCHES] = computed(lambda w: np.moveaxis(w, 1, -1), tensors[PATCHES], shape=shape)

    def restore(self, tensors: Tensors) -> None:
        """Undoes the converter's changes, under its names."""

    def tensors(self) -> dict[str, Stored]:
        self.restore(tensors := dict(self.stored))
        return {self.name_of(name): loadable(tensor) for name, tensor in tensors.items()}

    def name_of(self, name: str) -> str:
        if match := BLOCK.fullmatch(name):
            return f"{self.blocks}.{match[1]}.{renamed(match[2], self.block_names)}"
        return renamed(name, self.names)


def join_qkv(tensors: Tensors) -> None:
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        if tensors.keys() >= {*parts}:
            tensors[name.replace("attn_q", "attn_qkv")] = joined(*map(tensors.pop, parts))
