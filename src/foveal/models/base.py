"""What a family provides. Everything else about serving it is shared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from PIL import Image

from foveal.arrays import Floats
from foveal.backends.ops import KVShape, Ops, Paging, Tensor
from foveal.media.views import View
from foveal.weights.settings import Settings
from foveal.weights.source import Weights


class Decoder(Protocol):
    """A language model. It receives embeddings, never pixels."""

    width: int
    vocab_size: int
    context_length: int
    flops_per_token: float
    kv_shape: KVShape

    def embed(self, ops: Ops, ids: Tensor) -> Tensor: ...

    def __call__(self, ops: Ops, hidden: Tensor, positions: Tensor, paging: Paging) -> Tensor: ...

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor: ...


class Model(NamedTuple):
    decoder: Decoder
    # A tower with its projector: from a view to that view's embeddings.
    encode: Callable[[Ops, View], Tensor] | None = None


@dataclass(frozen=True)
class Item:
    """One image, ready for the model: its layout in the prompt, and what fills that layout."""

    # Stands in for the image's placeholder before the prompt is tokenized. Each placeholder token
    # within it takes one embedding.
    text: str
    views: tuple[View, ...] = ()
    embeddings: Floats | None = None  # Instead of views, if the caller computed them.

    @property
    def nbytes(self) -> int:
        own = 0 if self.embeddings is None else self.embeddings.nbytes
        return own + len(self.text) + sum(view.pixels.nbytes for view in self.views)


class ImageProcessor(Protocol):
    """Makes an image's views and its layout together, so the two cannot disagree."""

    placeholder: str

    def options(self, overrides: Mapping[str, Any]) -> Any:
        """Checks `mm_processor_kwargs`. The result's repr is part of every cache key."""

    def process(self, image: Image.Image, options: Any) -> Item: ...

    def from_embeddings(self, embeddings: Floats, extras: Mapping[str, Any]) -> Item:
        """`extras` are the other entries, if the embeddings came in a dict."""

    def dummy(self, options: Any, size: tuple[int, int] | None) -> Item:
        """A blank item, cheaply: for an image of this width and height, or else the costliest."""


class Family(NamedTuple):
    build: Callable[[Settings, Weights], Model]
    processor: Callable[[Settings, Path], ImageProcessor] | None = None
