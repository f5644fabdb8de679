"""What a model may ask of a back end.

Activations are two-dimensional, tokens by features, and come and go as float32. Indices are int32.
Only the back end that made a tensor, matrix or cache knows what is inside it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np

from foveal.backends.quantized import QuantizedMatrix
from foveal.utils.arrays import Array, Floats, Indices


class Tensor:
    """A back end's activations or indices. A model can only hand them to another op."""


class Matrix:
    """A back end's form of a layer's weights, for `linear` and `embed`."""


T = TypeVar("T")  # What a back end really uses as a Tensor,
M = TypeVar("M")  # and as a Matrix.
KVCache: TypeAlias = Any
# Rows of float32 that can be sliced and assigned: a NumPy array, or on a GPU a PyTorch tensor.
DeviceBuffer: TypeAlias = Any

Precision: TypeAlias = Literal["bfloat16", "float16", "float32"]
Activation: TypeAlias = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu"]

BLOCK_TOKENS = 16
NULL_BLOCK = -1  # In a block table, this stands for a block that has fallen behind the window.
BYTES_PER_VALUE: dict[Precision, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class StoredMatrix(Protocol):
    """A checkpoint's weight. Its first axis is the outputs, and the others are the inputs."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def pieces(self) -> Iterator[Array]:
        """Runs of whole rows, each valid until the next. bf16 comes as uint16."""


Part: TypeAlias = StoredMatrix | QuantizedMatrix


def loaded_bytes(part: Part, precision: Precision) -> int:
    if isinstance(part, QuantizedMatrix):
        return part.scheme.nbytes(*part.shape)
    return math.prod(part.shape) * BYTES_PER_VALUE[precision]


class KVShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class Paging(NamedTuple):
    """Which sequences a step's rows belong to, and where their keys and values live."""

    cache: KVCache
    # Per sequence: its first row, its rows, its length with those rows, and the index of its
    # first block in `block_ids`. They are in order of rows, and may be followed by zeros.
    sequences: Any
    block_ids: Any
    # Where layers differ in their tables: each layer's table, and its place within a block.
    layers: Sequence[tuple[Any, int]] = ()

    def of_layer(self, layer: int) -> tuple["Paging", int]:
        block_ids, place = self.layers[layer] if self.layers else (self.block_ids, layer)
        return Paging(self.cache, self.sequences, block_ids), place


class Scoring(NamedTuple):
    """How a causal layer weighs its keys. A cap or window of 0 is none."""

    scale: float
    cap: float = 0.0  # A scaled score becomes cap * tanh(score / cap).
    window: int = 0  # The keys that a query sees, its own included.


class LogitEdits(NamedTuple):
    """Changes to one row of logits before a draw, in this order. Ids are unique in each array."""

    allowed: Indices | None
    biased: Indices
    bias: Floats
    repeated: Indices
    repetition_penalty: float
    penalized: Indices
    penalty: Floats


class Draw(NamedTuple):
    """How to pick a token from one row of logits. Temperature 0 is greedy, and top_k 0 is off."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    uniform: float = 0.0  # Picks the token at this point of the distribution, in order of id.
    edits: LogitEdits | None = None


class Scores(NamedTuple):
    """Per row: one token's logprob and rank, and the likeliest tokens. Ties go to the lower id."""

    logprobs: Floats
    ranks: Indices
    top_tokens: Indices
    top_logprobs: Floats


class Input(NamedTuple):
    """The type and largest shape of an input of a recording. Its first axis may vary.

    A back end may pad a replay's first input with rows of zeros. Each other input is then padded
    to `per_row` rows for each of the first one's. A replay in which one has more is not padded.
    """

    shape: tuple[int, ...]
    dtype: type[np.generic] = np.int32
    per_row: int = 1


class Rows(NamedTuple):
    """The part of an embedding table that one rank has."""

    own: range
    of: int


class Group(Protocol):
    """The ranks that share a model. They all make the same calls, in the same order."""

    rank: int
    size: int

    def all_reduce(self, x: DeviceBuffer) -> None:
        """Overwrites `x` with the sum of every rank's. On a CPU they are added in order of rank."""

    def all_gather(self, x: DeviceBuffer, widths: Sequence[int], out: DeviceBuffer) -> None:
        """Puts every rank's `x`, of these widths, side by side."""


class Replay(Protocol):
    @property
    def memory_bytes(self) -> int:
        """The memory set aside for the largest inputs."""

    def __call__(self, *inputs: Array | DeviceBuffer) -> Sequence[Any]:
        """The outputs are valid until the next call, and may end in rows of padding."""


class Deferred(Protocol):
    """Work that can be done a little at a time."""

    @property
    def memory_bytes(self) -> int:
        """The memory set aside for its activations."""

    @property
    def finished(self) -> bool: ...

    def advance(self, flops: float) -> float:
        """Works for about this many FLOPs, and always for some. Returns how many."""

    def result(self) -> DeviceBuffer: ...


class Backend(Protocol[T, M]):
    precision: Precision

    def progress(self) -> int:
        """A number that keeps changing while kernels work. Any thread may ask."""

    # Moving data in and out

    def tensor(self, values: Array) -> T: ...

    def to_numpy(self, x: T) -> Array:
        """The result may share memory with `x`."""

    def load_matrix(
        self,
        parts: Sequence[Part],
        bias: Floats | None = None,
        gated: bool = False,
        slim: bool = False,
    ) -> M:
        """Stacks the outputs of `parts`, in any mix of formats. If gated, they are gate and up.

        `slim` asks for packed bf16, which is quicker to read for a few rows. Such a matrix serves
        `linear` alone.
        """

    def quantize(self, values: Floats, table: Floats, block: int) -> tuple[Array, Floats]:
        """Each block's largest magnitude is its scale, and each value gets the nearest code.

        `table` has 16 rising values. The scale of a block with NaN or infinity is not finite.
        """

    def kv_block_bytes(self, shape: KVShape) -> int: ...

    def new_kv_cache(self, shape: KVShape, blocks: int) -> KVCache:
        """The last block starts as zeros, since attention reads the null block's masked values."""

    def commit_kv_block(self, cache: KVCache, block: int) -> int:
        """Faults in an unused block's pages. Returns their bytes, or 0 if it never does this."""

    # Layers

    def embed(self, table: M, ids: T, scale: float = 1.0, rows: Rows | None = None) -> T:
        """An id that is outside the table's own `rows` gives zeros."""

    def linear(
        self,
        x: T,
        weight: M,
        activation: Activation = "none",
        residual: T | None = None,
    ) -> T:
        """activation(x W + bias) + residual. If gated, activation(gate) * up + residual."""

    def rms_norm(self, x: T, weight: T, epsilon: float, residual: T | None = None) -> T:
        """norm(x) + residual. A weight that is narrower than `x` norms each head by itself."""

    def layer_norm(
        self,
        x: T,
        weight: T,
        bias: T,
        epsilon: float,
        residual: T | None = None,
    ) -> T: ...

    def soft_cap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)"""

    def rotary_angles(self, positions: T, frequencies: T) -> T:
        """Cosines, then sines, of [token, axis] positions times [axis, pair] frequencies."""

    def rotary(self, x: T, angles: T) -> T:
        """Turns channels (i, i + head_dim / 2) of every head. The result may overwrite `x`."""

    def paged_attention(self, q: T, k: T, v: T, paging: Paging, layer: int, scoring: Scoring) -> T:
        """Stores the keys and values of every row, and only then attends causally."""

    def ragged_attention(
        self, q: T, k: T, v: T, lengths: Sequence[int], head_dim: int, scale: float
    ) -> T:
        """Full attention within each of the consecutive runs of rows that `lengths` gives."""

    def cross_attention(self, q: T, k: T, v: T, head_dim: int, scale: float) -> T:
        """Every query attends to every key, and their numbers may differ."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]:
        """Cuts the features into consecutive groups."""

    def join(self, parts: Sequence[T]) -> T:
        """Puts features side by side."""

    def gather_rows(self, x: T, rows: T) -> T:
        """Output row i is the rows of `x` that `rows[i]` lists, side by side."""

    def scatter_rows(self, x: T, rows: T, values: T) -> None:
        """Overwrites `x[rows]`."""

    # Collectives

    def all_reduce(self, x: T, group: Group) -> T:
        """Sums `x` over the ranks. The result may overwrite `x`."""

    def all_gather(self, x: T, widths: Sequence[int], group: Group) -> T: ...

    # Logits

    def keep_only(self, logits: T, row: int, allowed: bytes) -> None:
        """Overwrites with -inf the logits whose bits are clear. A byte's lowest bit is first."""

    def screening(self) -> Self:
        """The same ops, but `linear` may give an upper bound for an output that is not the largest
        of its row. They may keep a copy of each matrix at one byte a weight."""

    def clear_winners(self, logits: T) -> list[int] | None:
        """Returns each row's argmax, or None if any is so close that rounding could change it."""

    def sample(self, logits: T, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw's row: -1 if its largest logit is not finite. `logits` is kept."""

    def score(self, logits: T, rows: Indices, tokens: Indices, top: int) -> Scores: ...

    # Running many ops at once. `function` gets the Ops to call, and may not read any value.

    def record(self, function: Callable[..., Sequence[T]], *inputs: Input) -> Replay:
        """Prepares `function(ops, *inputs)` to be run many times."""

    def defer(self, function: Callable[[Any], T]) -> Deferred:
        """Prepares `function(ops)` to be run once, in pieces."""


class Ops(Backend[Tensor, Matrix], Protocol):
    """A back end as models see it, with its tensors and matrices opaque."""


def opaque(backend: Backend[T, M]) -> Ops:
    return cast(Ops, backend)
