"""What a family provides. Everything else about serving it is shared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from foveal.backends.ops import KVShape, Ops, Paging, Tensor
from foveal.hub.settings import Settings
from foveal.media.views import View
from foveal.models.files import ModelFiles
from foveal.models.processor import Processor
from foveal.weights.source import Weights


class Decoder(Protocol):
    """A language model. It receives embeddings, never pixels."""

    width: int
    vocab_size: int
    context_length: int
    default_length: int  # What max_model_len is, unless it is given.
    position_axes: int
    flops_per_token: float
    kv_shape: KVShape

    def set_max_length(self, ops: Ops, length: int) -> None:
        """Called once, before the first step."""

    def embed(self, ops: Ops, ids: Tensor) -> Tensor: ...

    def __call__(
        self, ops: Ops, hidden: Tensor, positions: Tensor, paging: Paging, kept_rows: Tensor
    ) -> Tensor:
        """Returns only `kept_rows`, so the last layer can leave out most of a prompt."""

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """After its one linear layer, it may apply nothing but a rising function."""


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    # A tower with its projector: from a view to that view's embeddings.
    encode: Callable[[Ops, View], Tensor] | None = None


@dataclass(frozen=True)
class Family:
    build: Callable[[Settings, Weights], Model]
    processor: Callable[[ModelFiles], Processor] | None = None
    # Tokens that end a turn though a checkpoint may not say so. Those it lacks are passed over.
    stop_tokens: tuple[str, ...] = ()
