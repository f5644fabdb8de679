"""What a family provides. Everything else about serving it is shared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from foveal.backends.ops import Ops, Paging, Tensor
from foveal.hub.settings import Settings
from foveal.layers.block import CacheSpec
from foveal.media.views import View
from foveal.models.files import ModelFiles
from foveal.models.processor import Processor
from foveal.utils.arrays import Array, Indices
from foveal.weights.source import Weights


class Decoder(Protocol):
    """A language model. It receives embeddings, never pixels."""

    width: int
    vocab_size: int
    context_length: int
    default_length: int  # What max_model_len is, unless it is given.
    position_axes: int
    flops_per_token: float
    cache_specs: list[CacheSpec]  # One for each layer.

    def set_max_length(self, ops: Ops, length: int) -> None:
        """Called once, before the first step."""

    def embed(self, ops: Ops, ids: Tensor) -> Tensor: ...

    def __call__(
        self, ops: Ops, hidden: Tensor, positions: Tensor, paging: Paging, kept_rows: Tensor
    ) -> Tensor:
        """Returns only `kept_rows`, so the last layer can leave out most of a prompt.

        The further inputs that its `Model` declares come as keywords.
        """

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """After its one linear layer, this may apply nothing but a rising function."""


class Tokens(Protocol):
    """One sequence's part of a step."""

    token_ids: list[int]
    start: int  # The index of the first in its sequence.
    positions: Indices | None  # [token, axis], unless they are the tokens' indices.


class TokenInput(NamedTuple):
    """An input of a step that has a row for each token."""

    width: int
    values: Callable[[Sequence[Tokens]], Array]
    dtype: type[np.generic] = np.int32


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    # A tower with its projector: from a view to that view's embeddings.
    encode: Callable[[Ops, View], Tensor] | None = None
    inputs: Mapping[str, TokenInput] = field(default_factory=dict)  # Beside `positions`.

    @property
    def step_inputs(self) -> dict[str, TokenInput]:
        axes = self.decoder.position_axes
        return {"positions": TokenInput(axes, partial(_positions, axes)), **self.inputs}


def _positions(axes: int, parts: Sequence[Tokens]) -> Indices:
    indices = chain(*(range(part.start, part.start + len(part.token_ids)) for part in parts))
    positions, row = np.fromiter(indices, np.int32)[:, None].repeat(axes, 1), 0
    for part in parts:
        if part.positions is not None:
            positions[row : row + len(part.token_ids)] = part.positions
        row += len(part.token_ids)
    return positions


@dataclass(frozen=True)
class Family:
    build: Callable[[Settings, Weights], Model]
    processor: Callable[[ModelFiles], Processor] | None = None
    # Tokens that end a turn though a checkpoint may not say so. Those it lacks are passed over.
    stop_tokens: tuple[str, ...] = ()
