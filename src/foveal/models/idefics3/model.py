"""Idefics3's vision tower, connector and decoder."""

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.media.views import View, squares
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer
from foveal.models.towers.clip import SIGLIP_DEFAULTS, Siglip, patches_per_side
from foveal.weights.source import Weights

VISION_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}


def read_vision(config: Settings) -> tuple[Settings, int]:
    """Returns the tower's settings, and the side of the patch square that becomes one token."""
    vision = config.section("vision_config").with_defaults(VISION_DEFAULTS)
    side, factor = patches_per_side(vision), config.count("scale_factor", 2)
    if side % factor:
        raise ModelError(f"{config.origin}: scale_factor does not divide {side} patches")
    return vision, factor


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision, factor = read_vision(config)
        self.tower = Siglip(vision, weights / "vision_model")
        self.squares = weights.ops.tensor(squares(self.tower.side, self.tower.side, factor))
        connector = weights / "connector.modality_projection"
        self.projection = connector.linear("proj", text_width, self.tower.width * factor**2)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        return ops.linear(ops.gather_rows(self.tower(ops, view), self.squares), self.projection)


def build(config: Settings, weights: Weights) -> Model:
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    text = config.section("text_config").overridden(tied)
    decoder = Transformer(text, body=weights / "model.text_model", head=weights)
    return Model(decoder, VisionEncoder(config, weights / "model", decoder.width))
