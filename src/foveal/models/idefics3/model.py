"""The tower, the connector and the decoder."""

import numpy as np

from foveal.arrays import Indices
from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.layers.mlp import read_activation
from foveal.media.views import View
from foveal.models import siglip
from foveal.models.base import Model
from foveal.models.llama import Llama
from foveal.weights.settings import Settings
from foveal.weights.source import Weights


def read_tower(config: Settings) -> tuple[siglip.Config, int]:
    """The tower's shape, and the side of the squares of patches that become one token."""
    vision = config.section("vision_config")
    tower = siglip.Config(
        width=vision.size("hidden_size", 1152),
        inner=vision.size("intermediate_size", 3072),
        layers=vision.size("num_hidden_layers", 12),
        heads=vision.size("num_attention_heads", 16),
        image_size=vision.size("image_size", 224),
        patch_size=vision.size("patch_size", 32),
        activation=read_activation(vision, "gelu_pytorch_tanh"),
        epsilon=vision.get("layer_norm_eps", 1e-6),
    )
    factor = config.size("scale_factor", 2)
    if tower.side % factor:
        raise ModelError(f"{config.origin}: scale_factor does not divide {tower.side} patches")
    return tower, factor


def pixel_shuffle_rows(side: int, factor: int) -> Indices:
    """For each token, the patches of its square, row by row."""
    grid = np.arange(side * side, dtype=np.int32).reshape(side // factor, factor, -1, factor)
    return grid.swapaxes(1, 2).reshape(-1, factor * factor)


class Encoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        tower, factor = read_tower(config)
        self.tower = siglip.Siglip(tower, weights / "vision_model")
        self.squares = weights.ops.tensor(pixel_shuffle_rows(tower.side, factor))
        connector = weights / "connector.modality_projection"
        self.projection = connector.linear("proj", text_width, tower.width * factor**2)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        return ops.linear(ops.gather_rows(self.tower(ops, view), self.squares), self.projection)


def build(config: Settings, weights: Weights) -> Model:
    text = config.section("text_config")
    if (kind := text.get("model_type", "llama")) != "llama":
        raise ModelError(f"{text.origin}: a text model of type {kind!r} is not supported")
    tied = config.get("tie_word_embeddings", False)
    decoder = Llama(text, body=weights / "model.text_model", head=weights, tied=tied)
    return Model(decoder, Encoder(config, weights / "model", decoder.width))
