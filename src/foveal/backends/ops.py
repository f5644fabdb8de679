"""What a model may ask of a back end.

Activations are two-dimensional, tokens by features, and come and go as float32. Indices are int32.
Only the back end that made a tensor, matrix or cache knows what is inside it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np

from foveal.backends.quantized import QuantizedMatrix
from foveal.media.views import Patching, View
from foveal.utils.arrays import Array, Floats, Indices


class Tensor:
    """A back end's activations or indices. A model can only hand them to another op."""


class Matrix:
    """A back end's form of a layer's weights, for `linear` and `embed`."""


class Experts:
    """A back end's form of a layer's experts."""


T = TypeVar("T")  # What a back end really uses as a Tensor,
M = TypeVar("M")  # and as a Matrix.
KVCache: TypeAlias = Any
# Rows of float32 that can be sliced and assigned: a NumPy array, or on a GPU a PyTorch tensor.
DeviceBuffer: TypeAlias = Any

Precision: TypeAlias = Literal["bfloat16", "float16", "float32"]
# clamped_swiglu is for gated layers: quick_gelu(min(gate, 7)) * (clamp(up, -7, 7) + 1).
Activation: TypeAlias = Literal[
    "none", "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "clamped_swiglu"
]
SWIGLU_LIMIT = 7.0
UNBOUNDED = -math.inf, math.inf

BLOCK_TOKENS = 16
NULL_BLOCK = -1  # In a block table, this stands for a block that has fallen behind the window.
LEAST_INT8_HEAD = 16  # Smaller heads keep exact scores.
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


class Update(NamedTuple):
    """An adapter adds x A^T B^T to a layer's outputs, from `first` on, before the activation."""

    a: Floats  # [rank, input]
    b: Floats  # [output, rank]
    first: int  # A gated layer's outputs are all its gates, and then all its up values.


class KVShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class StateShape(NamedTuple):
    """What gated DeltaNet keeps: its convolution's latest inputs, and a matrix for each head."""

    layers: int
    taps: int
    channels: int
    heads: int
    key_dim: int
    value_dim: int


class Paging(NamedTuple):
    """Which sequences a step's rows belong to, and where their keys and values live.

    A recurrent layer's cache is its states, and its table has two slots for each row: the state
    that a sequence starts from, in its first row, and where to save the state after the row.
    Slot 0 is all zeros, and saves nothing.
    """

    cache: KVCache
    # Per sequence: its first row, its rows, its length with those rows, and the index of its
    # first block in `block_ids`. They are in order of rows, and may be followed by zeros.
    sequences: Any
    block_ids: Any
    # Where layers differ: each layer's cache, its table, and its place within a block.
    layers: Sequence[tuple[KVCache, Any, int]] = ()
    kept_sequences: Any = None  # The same sequences, if only the step's kept rows go on.

    def of_layer(self, layer: int) -> tuple["Paging", int]:
        if not self.layers:
            return self, layer
        cache, block_ids, place = self.layers[layer]
        return Paging(cache, self.sequences, block_ids), place


class Scoring(NamedTuple):
    """How a causal layer weighs its keys. A cap or window of 0 is none."""

    scale: float
    cap: float = 0.0  # A scaled score becomes cap * tanh(score / cap).
    window: int = 0  # The keys that a query sees, its own included.


class Routing(NamedTuple):
    """A row goes to the experts with the largest logits, which a softmax then weighs."""

    per_token: int
    renormalizes: bool = True  # Whether the softmax is over the chosen experts alone.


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


class Backend(Protocol[T, M]):
    precision: Precision
    reduces_in_working_precision: bool  # Otherwise `all_reduce` sums in float32.

    def progress(self) -> int:
        """A number that keeps changing while kernels work. Any thread may ask."""

    # Moving data in and out

    def tensor(self, values: Array) -> T: ...

    def to_numpy(self, x: T) -> Array:
        """The result may share memory with `x`."""

    def patches(self, view: View, patching: Patching) -> T:
        """The same as `View.patches`, which a GPU does itself."""

    def load_matrix(
        self,
        parts: Sequence[Part],
        bias: Floats | None = None,
        gated: bool = False,
        slim: bool = False,
        may_round: bool = False,
    ) -> M:
        """Stacks the outputs of `parts`, in any mix of formats. If gated, they are gate and up.

        `may_round` allows another 16-bit form than bf16, if that multiplies faster. `slim` has no
        effect.
        """

    def load_int8_matrix(
        self, parts: Sequence[StoredMatrix], bias: Floats | None = None, gated: bool = False
    ) -> M:
        """The same, for `linear` alone, which then rotates weights and inputs and rounds them to
        bytes, as torch/int8.py defines. A weight that is not finite raises FloatingPointError."""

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

    def use_adapters(self, ids: Sequence[tuple[T, T]] | int) -> None:
        """Gives the adapter of all rows from here on, where 0 is none.

        In a recording, each input that rows come from is paired with the adapter of each row.
        Those inputs have different lengths, unless their rows are the same.
        """

    def use_int8_scores(self) -> None:
        """From here on, `ragged_attention` multiplies queries by keys in bytes (torch/int8.py)."""

    def kv_block_bytes(self, shape: KVShape) -> int: ...

    def new_kv_cache(self, shape: KVShape, blocks: int) -> KVCache:
        """The last block starts as zeros, since attention reads the null block's masked values."""

    def reshape_kv_cache(self, cache: KVCache, shape: KVShape) -> KVCache:
        """The same blocks, for narrower layers, of which a whole number fits in each of `cache`."""

    def state_bytes(self, shape: StateShape) -> int: ...

    def new_states(self, shape: StateShape, slots: int) -> KVCache: ...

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

    def experts(
        self,
        x: T,
        logits: T,
        experts: Any,
        routing: Routing,
        activation: Activation,
        residual: T | None = None,
    ) -> T:
        """The weighted sum of each row's experts, plus residual. A tie goes to the lower number."""

    def elementwise(
        self,
        x: T,
        activation: Activation = "none",
        factor: T | None = None,
        scale: float = 1.0,
        residual: T | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> T:
        """clamp(activation(x) * scale * factor + residual). The factor may be a single column."""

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

    def rotary(self, x: T, angles: T, head_dim: int = 0, distance: int = 0) -> T:
        """Turns the first channels of every head, in pairs that lie `distance` apart.

        By default, all are turned, in pairs (i, i + head_dim / 2). The result may overwrite `x`.
        """

    def paged_attention(
        self,
        q: T,
        k: T | None,
        v: T | None,
        paging: Paging,
        layer: int,
        scoring: Scoring,
        lookahead: T | None = None,
        sinks: T | None = None,
    ) -> T:
        """Stores the keys and values of every row, if there are any, and only then attends.

        A row sees the earlier tokens, and as many later ones as its one column of `lookahead` says.
        Each head's sink is one more score in the softmax, which has no value.
        """

    def causal_conv(self, x: T, weight: T, paging: Paging, layer: int) -> T:
        """silu of each channel's convolution. `weight` is [tap, channel], from the oldest row's."""

    def delta_rule(
        self, q: T, k: T, v: T, a: T, b: T, rates: T, dt_bias: T, paging: Paging, layer: int
    ) -> T:
        """The gated delta rule. For each row and value head in turn, with S the head's state:

        S *= exp(-rate * softplus(a + dt_bias));  S += k^T sigmoid(b) (v - k S);  out = q S
        """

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

    def gather_rows(self, x: T, rows: T, interleaves: bool = False) -> T:
        """Output row i is the rows of `x` that `rows[i]` lists, side by side or interleaved."""

    def scatter_rows(self, x: T, rows: T, values: T, adds: bool = False) -> None:
        """Overwrites `x[rows]`, or adds to them. No row is listed twice."""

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


class OverlappingOps(Ops, Protocol):
    """A back end on which a step can start before the host has seen the last one's tokens."""

    def sample_later(
        self, logits: Tensor, draws: Sequence[Draw], drawn: Tensor
    ) -> Callable[[], Indices]:
        """Starts `sample`, into the first rows of `drawn`. The function waits for the tokens."""

    def with_drawn(self, ids: Tensor, drawn: Tensor) -> Tensor:
        """Replaces each id -1 - i by `drawn[i]`, or by 0 if that draw failed."""


def opaque(backend: Backend[T, M]) -> Ops:
    return cast(Ops, backend)
