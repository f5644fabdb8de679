"""A decoder's block: a mixer across tokens, and then a feed-forward layer on each token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from foveal.backends.ops import Ops, Paging, StateShape, Tensor


class CacheSpec(NamedTuple):
    """What one layer keeps of earlier tokens. The heads are those of this rank."""

    kv_heads: int
    head_dim: int
    window: int = 0  # The layer reads only this many of the latest tokens, unless it is 0.
    most_kv_heads: int = 0  # Those of the rank that has the most, if that may be another.

    @property
    def most_width(self) -> int:
        return (self.most_kv_heads or self.kv_heads) * self.head_dim


class CrossSpec(NamedTuple):
    """The keys and values of an encoder's output. They are written once, and never grow."""

    heads: range  # Those of this rank.
    head_dim: int
    tokens: int


# A layer that reads another's keys and values keeps nothing.
LayerCache: TypeAlias = CacheSpec | CrossSpec | StateShape | None


class Step(NamedTuple):
    """What a decoder's mixers are told about the step."""

    angles: Tensor | None  # None where positions are added to the embeddings.
    paging: Paging
    inputs: Mapping[str, Tensor]  # The further inputs that the model declares.
    kept_rows: Tensor | None = None  # In the last layer, the other rows only fill the cache.
    window_angles: Tensor | None = None  # For layers with a window, if theirs differ.
    per_layer: Tensor | None = None  # Each layer's own embedding of the token, side by side.

    def kept(self, ops: Ops, x: Tensor) -> Tensor:
        return x if self.kept_rows is None else ops.gather_rows(x, self.kept_rows)

    def of_kept_rows(self, ops: Ops) -> "Step":
        """The step for layers that get only the kept rows. They can have no further inputs."""
        paging = self.paging._replace(sequences=self.paging.kept_sequences)
        by_row = self.angles, self.window_angles, self.per_layer
        angles, window, own = (x if x is None else self.kept(ops, x) for x in by_row)
        return Step(angles, paging, {}, None, window, own)


class Mixer(Protocol):
    @property
    def cache_spec(self) -> LayerCache: ...

    def __call__(self, ops: Ops, x: Tensor, step: Step, residual: Tensor | None = None) -> Tensor:
        """Returns only the step's kept rows, which are also the rows of `residual`."""


class FeedForward(Protocol):
    """Any layer that takes each token by itself. A norm is one too."""

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


def unchanged(ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Stands in for a norm that a block lacks before a branch."""
    return x


class DecoderLayer(Protocol):
    @property
    def mixer(self) -> Mixer: ...

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    """Whichever layer ends a branch adds the residual stream, which saves a pass over it."""

    before_mixer: FeedForward
    mixer: Mixer
    before_feed_forward: FeedForward
    feed_forward: FeedForward
    after_mixer: FeedForward | None = None
    after_feed_forward: FeedForward | None = None

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        if self.after_mixer:
            mixed = self.mixer(ops, self.before_mixer(ops, x), step)
            x = self.after_mixer(ops, mixed, step.kept(ops, x))
        else:
            x = self.mixer(ops, self.before_mixer(ops, x), step, step.kept(ops, x))
        normed = self.before_feed_forward(ops, x)
        if self.after_feed_forward:
            return self.after_feed_forward(ops, self.feed_forward(ops, normed), x)
        return self.feed_forward(ops, normed, x)
