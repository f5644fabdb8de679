"""A family outside Foveal: no tower, just each patch projected to the width of a Llama."""

from typing import Any

import numpy as np
from PIL import Image

from foveal.plugin import (
    Family,
    Item,
    Model,
    ModelFiles,
    Normalization,
    Ops,
    Placeholder,
    Processor,
    Settings,
    Tensor,
    Transformer,
    View,
    Weights,
)

ZERO_TO_ONE = Normalization(scale=1 / 255, mean=(0, 0, 0), std=(1, 1, 1))


def build(config: Settings, weights: Weights) -> Model:
    decoder = Transformer(config, body=weights / "model", head=weights)
    patch = config.size("patch_size")
    projection = weights.linear("patches", decoder.width, (3, patch, patch), bias=True)

    def encode(ops: Ops, view: View) -> Tensor:
        return ops.linear(ops.tensor(view.patches(patch)), projection)

    return Model(decoder, encode)


class PatchworkProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        slot = files.token("image_token_id", default="<image>")
        self.placeholders = {"image": Placeholder(slot)}
        side = files.config.size("image_size")
        patches = side // files.config.size("patch_size")
        self.size, self.layout = (side, side), (slot * patches + "\n") * patches

    def process(self, image: Image.Image, options: Any) -> Item:
        return Item(self.layout, (View(np.asarray(image.resize(self.size)), ZERO_TO_ONE),))

    def dummy(self, options: Any, size: tuple[int, int] | None) -> Item:
        return Item(self.layout, (View.blank(self.size, ZERO_TO_ONE),))


FAMILY = Family(build, PatchworkProcessor)
