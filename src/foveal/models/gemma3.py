"""Gemma 3 with images: SigLIP on one square view, pooled to tokens that see each other."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.norm import RMSNorm
from foveal.layers.tower import average_pool
from foveal.media.resizing import Size, resize
from foveal.media.views import View, squares
from foveal.models.base import Family, Model
from foveal.models.decoders.gemma import Gemma3WithImages
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.files import CENTRED_NORMALIZATION, ModelFiles
from foveal.models.llava.model import TOWER_NAMES
from foveal.models.processor import Item, Placeholder, Processor, require_count
from foveal.models.towers.clip import SIGLIP_DEFAULTS, Siglip, patches_per_side
from foveal.utils import checks
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights


def read_vision(config: Settings) -> tuple[Settings, int]:
    """Returns the tower's settings, and the tokens of an image."""
    vision = config.section("vision_config").with_defaults(SIGLIP_DEFAULTS)
    tokens = config.count("mm_tokens_per_image", 256)
    if int(tokens**0.5) ** 2 != tokens or patches_per_side(vision) % int(tokens**0.5):
        raise ModelError(f"{config.origin}: the patches cannot be pooled to {tokens} tokens")
    return vision, tokens


class Gemma3Processor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        vision, self._tokens = read_vision(files.config)
        start = files.token("boi_token_index", "boi_token_id", default="<start_of_image>")
        slot = files.token("image_token_index", "image_token_id", default="<image_soft_token>")
        end = files.token("eoi_token_index", "eoi_token_id", default="<end_of_image>")
        self.placeholders = {"image": Placeholder(start, slot)}
        self._layout = f"\n\n{start}{slot * self._tokens}{end}\n\n"
        settings, side = files.preprocessor, vision.count("image_size")
        settings.require("size", {"height": side, "width": side})
        settings.require("do_resize", True)
        settings.require("do_pan_and_scan", False)
        self._size = side, side
        self._normalization = files.normalization(CENTRED_NORMALIZATION)
        self._resampling = files.resampling(Image.Resampling.BILINEAR)

    def options(self, overrides: Mapping[str, Any]) -> None:
        given = checks.mapping("mm_processor_kwargs", overrides, ["do_pan_and_scan"])
        checks.one_of("do_pan_and_scan", given.get("do_pan_and_scan") or False, [False])

    def process(self, image: Image.Image, options: None) -> Item:
        pixels = np.asarray(resize(image, self._size, self._resampling))
        return Item(self._layout, (View(pixels, self._normalization),))

    def dummy(self, options: None, size: Size | None) -> Item:
        return Item(self._layout, (View.blank(self._size, self._normalization),))

    def from_embeddings(self, embeddings: Floats, extras: Mapping[str, Any], options: None) -> Item:
        checks.mapping("a dict of image embeddings", extras, ["image_embeds"])
        require_count(embeddings, self._tokens, "an image")
        return Item(self._layout, embeddings=embeddings)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision, self.tokens = read_vision(config)
        self.tower = Siglip(vision, weights.first_of(*TOWER_NAMES))
        scope = weights.first_of("multi_modal_projector", "model.multi_modal_projector")
        width, epsilon = self.tower.width, vision.positive("layer_norm_eps")
        self.norm = RMSNorm(scope / "mm_soft_emb_norm", width, epsilon, offset=1)
        self.projection = scope.transposed("mm_input_projection_weight", text_width, width)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        side = self.tower.side
        groups = squares(side, side, side // int(self.tokens**0.5))
        return ops.linear(
            self.norm(ops, average_pool(ops, self.tower(ops, view), groups)), self.projection
        )


def build(config: Settings, weights: Weights) -> Model:
    body = weights.first_of("language_model.model", "model.language_model")
    head = weights / "language_model" if body.prefix.startswith("language_model") else weights
    decoder = Transformer(read_text(config, is_tied=True), body, head, Gemma3WithImages)
    encoder = VisionEncoder(config, weights, decoder.width)
    return Model(decoder, encoder, two_way_tokens=encoder.tokens)


FAMILY = Family(build, Gemma3Processor, stop_tokens=("<end_of_turn>",))
