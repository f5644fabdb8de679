"""What the engine asks of a back end, beside the ops that a model calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np

from foveal.backends.ops import GenericOps, KVCache, Matrix, Precision, StateShape, Tensor
from foveal.backends.quantized import QuantizedMatrix, QuantScheme
from foveal.utils.arrays import Array, Floats, Indices

T = TypeVar("T")  # What a back end really uses as a Tensor,
M = TypeVar("M")  # and as a Matrix.
T_contra = TypeVar("T_contra", contravariant=True)
# Rows of float32 that can be sliced and assigned: a NumPy array, or on a GPU a PyTorch tensor.
DeviceBuffer: TypeAlias = Any

# The integers to which `linear` rounds both a matrix's weights and its inputs. With int8 it rotates
# them first, as torch/int8.py defines.
Rounding: TypeAlias = Literal["int16", "int8"] | None

LEAST_INT8_HEAD = 16  # Smaller heads keep exact scores.
BYTES_PER_VALUE: dict[Precision, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class StoredMatrix(Protocol):
    """A checkpoint's weight. Its first axis is the outputs, and the others are the inputs."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def pieces(self) -> Iterator[Array]:
        """Runs of whole rows, each valid until the next. bf16 comes as uint16."""


Part: TypeAlias = StoredMatrix | QuantizedMatrix


def scheme_of(part: Part) -> QuantScheme | None:
    return part.scheme if isinstance(part, QuantizedMatrix) else None


def loaded_bytes(part: Part, precision: Precision) -> int:
    if isinstance(part, QuantizedMatrix):
        return part.scheme.nbytes(*part.shape)
    return math.prod(part.shape) * BYTES_PER_VALUE[precision]


class Update(NamedTuple):
    """An adapter adds x A^T B^T to a layer's outputs, from `first` on, before the activation."""

    a: Floats  # [rank, input]
    b: Floats  # [output, rank]
    first: int  # A gated layer's outputs are all its gates, and then all its up values.


class KVShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class LogitEdits(NamedTuple):
    """Changes to one row of logits before a draw, in this order. Ids are unique in each array."""

    allowed: Indices | None
    biased: Indices
    bias: Floats
    repeated: Indices
    repetition_penalty: float
    penalized: Indices
    penalty: Floats
    # If the tokens from this id on are together likelier than each other one, only they remain.
    pooled_from: int = 0  # 0 is off.


_IDS, _VALUES = np.empty(0, np.int32), np.empty(0, np.float32)
NO_EDITS = LogitEdits(None, _IDS, _VALUES, _IDS, 1.0, _IDS, _VALUES)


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
    to `per_row` rows for each of the first one's, and `spare` more. A replay in which one has more
    is not padded.
    """

    shape: tuple[int, ...]
    dtype: type[np.generic] = np.int32
    per_row: int = 1
    spare: int = 0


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


class Loading(Protocol[M]):
    """Turns a checkpoint's weights, and adapters, into what the ops take."""

    has_int16: bool  # Whether it multiplies 16-bit integers faster than its own precision.

    def load_matrix(
        self,
        parts: Sequence[Part],
        bias: Floats | None = None,
        gated: bool = False,
        rounding: Rounding = None,
    ) -> M:
        """Stacks the outputs of `parts`, in any mix of formats. If gated, they are gate and up.

        int16 needs `has_int16`, and quantized parts stay packed in it. int8 takes only plain
        parts, and raises FloatingPointError for a weight that is not finite.
        """

    def load_experts(self, ups: Sequence[M], downs: Sequence[M], scales: Floats) -> Any:
        """Each expert has a gated matrix of one format, a plain one, and a factor on its weight."""

    def quantize(self, values: Floats, table: Floats, block: int) -> tuple[Array, Floats]:
        """Each block's largest magnitude is its scale, and each value gets the nearest code.

        `table` has 16 rising values. The scale of a block with NaN or infinity is not finite.
        """

    def quantize_groups(self, values: Floats) -> tuple[Array, Array, Array]:
        """For each row of finite values: 4-bit codes, a bf16 scale and a zero point.

        Of 16 candidates for the last two, a row gets the one with the least squared error.
        """

    def with_adapters(self, matrix: M) -> M:
        """The same layer, to which `linear` adds the updates of each row's adapter."""

    def set_adapter(self, matrix: M, adapter: int, updates: Sequence[Update]) -> None:
        """The updates come in order of their outputs. With none, the layer forgets the adapter."""


class Caches(Protocol):
    """Allocates what layers keep of earlier tokens."""

    def kv_block_bytes(self, shape: KVShape) -> int: ...

    def new_kv_cache(self, shape: KVShape, blocks: int) -> KVCache:
        """The last block starts as zeros, since attention reads the null block's masked values."""

    def reshape_kv_cache(self, cache: KVCache, shape: KVShape) -> KVCache:
        """The same blocks, for narrower layers, of which a whole number fits in each of `cache`."""

    def read_keys(self, cache: KVCache, layer: int, blocks: Indices) -> Floats:
        """Returns one layer's keys in these blocks: [token, head, channel]."""

    def state_bytes(self, shape: StateShape) -> int: ...

    def new_states(self, shape: StateShape, slots: int) -> KVCache: ...

    def commit_kv_block(self, cache: KVCache, block: int) -> int:
        """Faults in an unused block's pages. Returns their bytes, or 0 if it never does this."""


class Collectives(Protocol[T]):
    reduces_in_working_precision: bool  # Otherwise `all_reduce` sums in float32.

    def all_reduce(self, x: T, group: Group) -> T:
        """Sums `x` over the ranks. The result may overwrite `x`."""

    def all_gather(self, x: T, widths: Sequence[int], group: Group) -> T: ...


class Sampling(Protocol[T_contra]):
    """Turns logits into tokens and logprobs."""

    def keep_only(self, logits: T_contra, row: int, allowed: bytes) -> None:
        """Overwrites with -inf the logits whose bits are clear. A byte's lowest bit is first."""

    def clear_winners(self, logits: T_contra) -> list[int] | None:
        """Returns each row's argmax, or None if any is so close that rounding could change it."""

    def sample(self, logits: T_contra, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw's row: -1 if its largest logit is not finite. `logits` is kept."""

    def score(self, logits: T_contra, rows: Indices, tokens: Indices, top: int) -> Scores: ...


class Recording(Protocol[T_contra]):
    """Runs many ops at once. `function` gets the back end to call, and may not read any value."""

    def record(self, function: Callable[..., Sequence[T_contra]], *inputs: Input) -> Replay:
        """Prepares `function(ops, *inputs)` to be run many times."""

    def defer(self, function: Callable[[Any], T_contra]) -> Deferred:
        """Prepares `function(ops)` to be run once, in pieces."""

    def use_adapters(self, ids: Sequence[tuple[T_contra, T_contra]] | int) -> None:
        """Gives the adapter of all rows from here on, where 0 is none.

        In a recording, each input that rows come from is paired with the adapter of each row.
        Those inputs have different lengths, unless their rows are the same.
        """


class GenericBackend(
    GenericOps[T, M], Loading[M], Caches, Collectives[T], Sampling[T], Recording[T], Protocol[T, M]
):
    def progress(self) -> int:
        """A number that keeps changing while kernels work. Any thread may ask."""

    def to_numpy(self, x: T) -> Array:
        """The result may share memory with `x`."""

    def embed(self, table: M, ids: T, scale: float = 1.0, rows: Rows | None = None) -> T:
        """An id that is outside the table's own `rows` gives zeros."""

    def int8_attention(
        self, q: T, k: T, v: T, lengths: Sequence[int], head_dim: int, scale: float
    ) -> T:
        """`ragged_attention`, with queries times keys in bytes, as torch/int8.py defines."""

    def screening(self) -> Self:
        """The same ops, but `linear` may give an upper bound for an output that is not the largest
        of its row. They may keep a copy of each matrix at one byte a weight."""


class Backend(GenericBackend[Tensor, Matrix], Protocol):
    """A whole back end, with its tensors and matrices opaque."""


class OverlappingBackend(Backend, Protocol):
    """A back end on which a step can start before the host has seen the last one's tokens."""

    def sample_later(
        self, logits: Tensor, draws: Sequence[Draw], drawn: Tensor
    ) -> Callable[[], Indices]:
        """Starts `sample`, into the first rows of `drawn`. The function waits for the tokens."""

    def with_drawn(self, ids: Tensor, drawn: Tensor) -> Tensor:
        """Replaces each id -1 - i by `drawn[i]`, or by 0 if that draw failed."""


def opaque(backend: GenericBackend[T, M]) -> Backend:
    return cast(Backend, backend)
