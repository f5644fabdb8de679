"""LLaVA's vision tower, projector and decoder."""

from typing import Any, NamedTuple

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.mlp import MLP, read_activation
from foveal.media.views import View
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.towers.clip import CLIP_DEFAULTS, SIGLIP_DEFAULTS, Clip, Siglip
from foveal.models.towers.pixtral import PIXTRAL_DEFAULTS, Pixtral
from foveal.weights.source import Weights

TOWERS: dict[str, tuple[type[Siglip | Pixtral], dict[str, Any]]] = {
    "clip_vision_model": (Clip, CLIP_DEFAULTS),
    "siglip_vision_model": (Siglip, SIGLIP_DEFAULTS),
    "pixtral": (Pixtral, PIXTRAL_DEFAULTS),
}
# The tower's weights have one of these prefixes, depending on the transformers that saved them.
TOWER_NAMES = (
    "vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower.vision_model",
    "model.vision_tower",
)


class Features(NamedTuple):
    """Which hidden states of which tower go to the projector."""

    tower: type[Siglip | Pixtral]
    vision: Settings
    depths: list[int]  # The hidden states after this many blocks are concatenated.
    drops_first: bool  # Whether to drop the first row, which is CLIP's class token.

    @classmethod
    def read(cls, config: Settings) -> "Features":
        vision = config.section("vision_config")
        vision.require("model_type", *TOWERS)
        tower, defaults = TOWERS[vision.get("model_type", "clip_vision_model")]
        vision = vision.with_defaults(defaults)

        key, blocks = "vision_feature_layer", vision.count("num_hidden_layers")
        layers = config.values.get(key)
        layers = layers if isinstance(layers, list) else [config.get(key, -2)]
        if not layers or not all(type(n) is int and -blocks - 1 <= n <= blocks for n in layers):
            raise ModelError(f"{config.origin}: {key} must name layers of {blocks}, not {layers}")

        key = "vision_feature_select_strategy"
        strategies = ("full",) if tower is Pixtral else ("default", "full")
        config.require(key, *strategies)
        drops_first = config.get(key, strategies[0]) == "default"
        return cls(tower, vision, [n % (blocks + 1) for n in layers], drops_first)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        tower, vision, self.depths, self.drops_first = Features.read(config)
        self.tower = tower(vision, weights.first_of(*TOWER_NAMES), max(self.depths))
        self.projector = MLP(
            weights.first_of("multi_modal_projector", "model.multi_modal_projector"),
            width=self.tower.width * len(self.depths),
            inner=text_width,
            activation=read_activation(config, "projector_hidden_act", "gelu"),
            outputs=text_width,
            names=("linear_1", "linear_2"),
            bias=config.get("multimodal_projector_bias", True),
        )

    def __call__(self, ops: Ops, view: View) -> Tensor:
        states = {i: x for i, x in enumerate(self.tower.states(ops, view)) if i in self.depths}
        x = ops.join([states[depth] for depth in self.depths])
        if self.drops_first:
            rows, columns = view.grid(self.tower.patch_size)
            rest = np.arange(1, rows * columns + self.tower.has_class_token, dtype=np.int32)
            x = ops.gather_rows(x, ops.tensor(rest[:, None]))
        return self.projector(ops, x)


def build(config: Settings, weights: Weights) -> Model:
    text = read_text(config)
    if Features.read(config).tower is Pixtral:  # Mistral's default window is not Pixtral's.
        text = text.with_defaults({"sliding_window": None})
    body = weights.first_of("language_model.model", "model.language_model", "model")
    head = weights / "language_model" if body.prefix.startswith("language_model") else weights
    decoder = Transformer(text, body, head)
    return Model(decoder, VisionEncoder(config, weights, decoder.width))
