"""How layers get their weights: by checkpoint name, from a source that knows storage and ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from foveal.backends.ops import Matrix, Ops, Part, Tensor, loaded_bytes
from foveal.errors import ModelError
from foveal.parallel.sharded_ops import SplitByInputs, SplitByVocabulary
from foveal.parallel.shares import feature_share, head_share
from foveal.utils.arrays import Array, Floats
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.cuts import Whole, cut_columns, cut_rows
from foveal.weights.mistral import HalfSplit
from foveal.weights.quant import Stored
from foveal.weights.quant.in_flight import Quantizer
from foveal.weights.safetensors_file import StoredTensor


class Heads(NamedTuple):
    query: int
    kv: int
    size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values."""
        return self.query * self.size, self.kv * self.size, self.kv * self.size


@dataclass
class Sharding:
    """This rank's place among those that split the model, and what it has been given so far."""

    rank: int = 0
    size: int = 1
    splits_towers: bool = False
    kv_heads: int | None = None
    held_bytes: int = 0


class _Layer(NamedTuple):
    name: str
    outputs: int
    own: Sequence[range]  # The runs of outputs that this rank takes.
    rotated_head_dim: int = 0


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. `weights / "mlp"` goes one level down.

    A layer says how ranks split it by the method that it calls: `attention` by heads,
    `feed_forward` by inner features, and `vocabulary` by tokens. The others are not split.
    """

    checkpoint: Checkpoint
    ops: Ops
    quantizer: Quantizer | None = None
    sharding: Sharding = field(default_factory=Sharding)
    packs_decoder: bool = False  # Whether the decoder's blocks are held as packed bf16.
    is_decoder: bool = False
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def of_decoder(self) -> "Weights":
        """Marks these as a decoder's blocks, which ranks split even if they keep towers whole."""
        return replace(self, is_decoder=True)

    def first_of(self, *names: str) -> "Weights":
        """Goes down to the first name that has tensors. Savers differ in what they call a part."""
        scopes = [self / name for name in names]
        return next((s for s in scopes if self.checkpoint.has_prefix(s.prefix)), scopes[0])

    def array(self, name: str, *shape: int) -> Floats:
        """The values of a small tensor."""
        return self._take(name, *shape).read()

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensor(self.array(name, size))

    def linear(
        self, name: str, outputs: int, inputs: int | tuple[int, ...], bias: bool = False
    ) -> Matrix:
        """A linear layer, or a patch convolution's kernel. Every rank has the whole of it."""
        return self._stacked([_Layer(name, outputs, [range(outputs)])], inputs, bias)

    def vocabulary(self, name: str, tokens: int, width: int) -> Matrix:
        """An embedding table or an output head."""
        rank, size = self.sharding.rank, self.sharding.size
        shares = [feature_share(tokens, each, size) for each in range(size)]
        own = self._stacked([_Layer(name, tokens, [shares[rank]])], width, bias=False)
        return SplitByVocabulary(own, shares) if size > 1 else own

    def feed_forward(
        self, ups: Sequence[str], down: str, width: int, inner: int, outputs: int, bias: bool
    ) -> tuple[Matrix, Matrix]:
        """Returns the up projection, which is gated if it has two names, and the down one."""
        rank, size = self._place(self.is_decoder)
        own = feature_share(inner, rank, size)
        up = self._stacked([_Layer(name, inner, [own]) for name in ups], width, bias, len(ups) == 2)
        if size == 1:
            return up, self.linear(down, outputs, inner, bias)
        return up, self._by_inputs(down, outputs, inner, own, bias)

    def attention(
        self,
        qkv: Sequence[str],
        out: str,
        heads: Heads,
        width: int,
        qkv_bias: bool,
        out_bias: bool,
        is_cached: bool,
    ) -> tuple[Heads, Matrix, Matrix]:
        """This rank's heads; their queries, keys and values side by side; and the layer out.

        `qkv` names three layers, or one that stacks them.
        """
        rank, size = self._place(self.is_decoder or is_cached)
        own, (wide, narrow, _) = head_share(heads.query, heads.kv, rank, size), heads.widths
        query, kv = (range(r.start * heads.size, r.stop * heads.size) for r in (own.query, own.kv))
        if len(qkv) == 1:
            runs = [query, _shifted(kv, wide), _shifted(kv, wide + narrow)]
            layers = [_Layer(qkv[0], wide + 2 * narrow, runs)]
        else:
            layers = [
                _Layer(qkv[0], wide, [query], rotated_head_dim=heads.size),
                _Layer(qkv[1], narrow, [kv], rotated_head_dim=heads.size),
                _Layer(qkv[2], narrow, [kv]),
            ]
        stacked = self._stacked(layers, width, qkv_bias)
        if size == 1:
            return heads, stacked, self.linear(out, width, wide, out_bias)
        if is_cached:
            self.sharding.kv_heads = len(own.kv)
        back = self._by_inputs(out, width, wide, query, out_bias, own.is_spare)
        return Heads(len(own.query), len(own.kv), heads.size), stacked, back

    def unstacked(self, weight: str, bias: str, count: int, size: int) -> list[Matrix]:
        """Square layers on different inputs, which one weight and one bias tensor stack."""
        stored, biases = self._take(weight, count * size, size), self.array(bias, count * size)
        return [
            self._load([stored.rows(start, size)], biases[start : start + size])
            for start in range(0, count * size, size)
        ]

    def transposed(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A bare tensor that is stored inputs by outputs."""
        values = np.ascontiguousarray(self.array(name, inputs, outputs).T)
        return self._load([_InMemory(values)])

    def tie(self, name: str, scope: "Weights", twin: str) -> bool:
        """Whether a layer here can also serve as `twin` in `scope`, as a config asks.

        A saver keeps either of two tied weights, or both. A merged fine-tune may keep two that
        differ, and then each layer takes its own, as in transformers.
        """
        return self.checkpoint.tie(f"{self.prefix}{name}.weight", f"{scope.prefix}{twin}.weight")

    def skip(self, pattern: str) -> None:
        """Declares that the tensors matching a glob, if any, are not needed."""
        self.checkpoint.skip(self.prefix + pattern)

    def _place(self, is_decoder: bool) -> tuple[int, int]:
        """Returns this rank's number among those that split a layer, and their count."""
        sharding = self.sharding
        return (sharding.rank, sharding.size) if is_decoder or sharding.splits_towers else (0, 1)

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.checkpoint.take(self.prefix + name, shape)
        if not isinstance(tensor, StoredTensor):
            raise ModelError(f"tensor {tensor.name} is quantized, which only a linear layer can be")
        return tensor

    def _weight(self, layer: str, shape: tuple[int, ...], rotated_head_dim: int = 0) -> Whole:
        name = f"{self.prefix}{layer}.weight"
        tensor = self.checkpoint.take(name, shape)
        if not isinstance(tensor, StoredTensor):
            return tensor
        reorders = rotated_head_dim and self.checkpoint.rotates_neighbours
        ordered = HalfSplit(tensor, rotated_head_dim) if reorders else tensor
        return self.quantizer(name, ordered) if self.quantizer else ordered

    def _stacked(
        self,
        layers: Sequence[_Layer],
        inputs: int | tuple[int, ...],
        bias: bool,
        gated: bool = False,
    ) -> Matrix:
        row = (inputs,) if isinstance(inputs, int) else inputs
        parts, biases = [], []
        for name, outputs, runs, rotated_head_dim in layers:
            whole = self._weight(name, (outputs, *row), rotated_head_dim)
            parts += [cut_rows(whole, run) for run in runs]
            if bias:
                biases.append(self.array(f"{name}.bias", outputs)[np.concatenate(runs)])
        return self._load(parts, np.concatenate(biases) if bias else None, gated)

    def _by_inputs(
        self, name: str, outputs: int, inputs: int, own: range, bias: bool, is_spare: bool = False
    ) -> Matrix:
        part = cut_columns(cast(Stored, self._weight(name, (outputs, inputs))), own)
        if is_spare:
            part = _InMemory(np.zeros(part.shape, np.float32))
        biases = self.array(f"{name}.bias", outputs) if bias else None
        return SplitByInputs(self._load([part], None if self.sharding.rank else biases))

    def _load(
        self, parts: Sequence[Part], bias: Floats | None = None, gated: bool = False
    ) -> Matrix:
        self.sharding.held_bytes += sum(loaded_bytes(part, self.ops.precision) for part in parts)
        return self.ops.load_matrix(parts, bias, gated, self.packs_decoder and self.is_decoder)


def _shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


@dataclass(frozen=True)
class _InMemory:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def pieces(self) -> Iterator[Array]:
        yield self.values
