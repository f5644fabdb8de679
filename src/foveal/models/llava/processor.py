"""Makes an image one square view, with a token for each patch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.media.resizing import MAX_UNCROPPED_PIXELS, Size, resize_and_crop
from foveal.media.views import View
from foveal.models.files import CENTRED_NORMALIZATION, CLIP_NORMALIZATION, ModelFiles
from foveal.models.llava.model import Features
from foveal.models.pixtral.processor import PixtralProcessor
from foveal.models.processor import Item, Placeholder, Processor, require_count
from foveal.models.towers.clip import patches_per_side
from foveal.models.towers.pixtral import Pixtral
from foveal.utils import checks
from foveal.utils.arrays import Floats

KINDS = ("CLIP", "Siglip", "Llava")


def open_processor(files: ModelFiles) -> Processor:
    features = Features.read(files.config)
    if features.tower is Pixtral:
        return PixtralProcessor(files, features.vision)
    return LlavaProcessor(files, features)


class LlavaProcessor(Processor):
    def __init__(self, files: ModelFiles, features: Features) -> None:
        token = files.token("image_token_index", "image_token_id", default="<image>")
        self.placeholders = {"image": Placeholder(token)}
        patches = patches_per_side(features.vision) ** 2
        self._tokens = patches + features.tower.has_class_token - features.drops_first
        self._layout = token * self._tokens

        settings, self._side = files.preprocessor, features.vision.count("image_size")
        names = [f"{kind}ImageProcessor{end}" for kind in KINDS for end in ("", "Fast", "Pil")]
        settings.require("image_processor_type", *names)
        settings.require("do_resize", True)
        kind = settings.get("image_processor_type", "CLIP")
        is_siglip = kind.startswith("Siglip")
        self._size = _read_size(settings, "size", bare_is_square=is_siglip)
        crops = settings.get("do_center_crop", not is_siglip)
        final = _read_size(settings, "crop_size", bare_is_square=True) if crops else self._size
        if final != (self._side, self._side) or np.min(self._size) < self._side:
            raise ModelError(
                f"{settings.origin}: its size and crop_size do not make "
                f"the squares of {self._side} pixels that the tower takes"
            )
        self._pads = kind.startswith("Llava") and settings.get("do_pad", False)
        self._resampling = files.resampling(Image.Resampling.BICUBIC)
        usual = CENTRED_NORMALIZATION if is_siglip else CLIP_NORMALIZATION
        self._normalization = files.normalization(usual)

    def process(self, image: Image.Image, options: Any) -> Item:
        if self._pads:
            image = self._padded_to_square(image)
        size = self._size
        if isinstance(size, int):
            width, height = (int(size * side / min(image.size)) for side in image.size)
            size = width, height
        square = resize_and_crop(image, size, self._side, self._resampling)
        return Item(self._layout, (View(np.asarray(square), self._normalization),))

    def from_embeddings(self, embeddings: Floats, extras: Mapping[str, Any], options: Any) -> Item:
        checks.mapping("a dict of image embeddings", extras, ["image_embeds"])
        require_count(embeddings, self._tokens, "an image")
        return Item(self._layout, embeddings=embeddings)

    def dummy(self, options: Any, size: Size | None) -> Item:
        return Item(self._layout, (View.blank((self._side, self._side), self._normalization),))

    def _padded_to_square(self, image: Image.Image) -> Image.Image:
        if max(image.size) ** 2 > MAX_UNCROPPED_PIXELS:  # A thin strip would grow to gigabytes.
            image = image.reduce(max(image.size) // (4 * self._side) + 1)
        left, top = ((max(image.size) - side) // 2 for side in image.size)
        right, bottom = ((max(image.size) - side + 1) // 2 for side in image.size)
        fill = tuple(int(255 * mean) for mean in self._normalization.mean)
        return ImageOps.expand(image, (left, top, right, bottom), fill)


def _read_size(settings: Settings, key: str, bare_is_square: bool) -> int | Size:
    """Reads a size setting, which is either the shortest edge or an exact (width, height)."""
    if isinstance(settings.values.get(key), int):
        edge = settings.size(key)
        return (edge, edge) if bare_is_square else edge
    size = settings.section(key)
    if size.values.get("shortest_edge"):
        size.require_only(["shortest_edge"])
        return size.size("shortest_edge")
    size.require_only(["width", "height"])
    return size.size("width"), size.size("height")
