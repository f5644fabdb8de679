"""How layers get their weights: by checkpoint name, from a source that knows storage and ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from foveal.backends.backend import Backend, Part, loaded_bytes
from foveal.backends.ops import Experts, Matrix, Tensor
from foveal.backends.quantized import QuantizedMatrix
from foveal.errors import ModelError
from foveal.parallel.sharded_ops import SplitByInputs, SplitByVocabulary, SplitExperts
from foveal.parallel.shares import HeadShare, feature_share, head_share
from foveal.utils.arrays import Array, Floats
from foveal.weights.adaptable import AdaptableLayers, Place
from foveal.weights.adapter import LayerShape
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.cuts import Whole, cut_columns, cut_rows
from foveal.weights.mistral import HalfSplit
from foveal.weights.quant.in_flight import Quantizer
from foveal.weights.quant.layers import Stored, values_of
from foveal.weights.quant.rounding import with_rounded_inputs
from foveal.weights.safetensors_file import RowReader, StoredTensor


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


class Outputs(NamedTuple):
    """A linear layer's part in a stack of layers with one input."""

    name: str
    total: int
    own: Sequence[range]  # The runs of outputs that this rank takes.
    rotated_head_dim: int = 0


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. `weights / "mlp"` goes one level down.

    A layer says how ranks split it by the method that it calls: `attention` by heads,
    `feed_forward` and `experts` by inner features, and `vocabulary` by tokens. A layer of another
    shape asks for its `own_heads` or `own_features`, and cuts with `stacked` and `by_inputs`.
    """

    checkpoint: Checkpoint
    ops: Backend
    quantizer: Quantizer | None = None
    sharding: Sharding = field(default_factory=Sharding)
    is_decoder: bool = False
    prefix: str = ""
    rounds_inputs: bool | None = False  # Of quantized layers. None leaves it to each one's format.
    adaptable: AdaptableLayers | None = None
    may_round: bool = True  # Experts, embedding tables and the head stay in bf16.
    has_int8_towers: bool = False  # For the layers that ranks could split: nearly all of the work.
    is_headless: bool = False  # Whether the model will only be pooled, and needs no output head.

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
        return values_of(self.checkpoint.take(self.prefix + name, shape))

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensor(self.array(name, size))

    def linear(
        self, name: str, outputs: int, inputs: int | tuple[int, ...], bias: bool = False
    ) -> Matrix:
        """A linear layer, or a patch convolution's kernel. Every rank has the whole of it."""
        whole = [Outputs(name, outputs, [range(outputs)])]
        return replace(self, has_int8_towers=False).stacked(whole, inputs, bias)

    def on_demand(self, name: str, rows: int, width: int) -> RowReader:
        """A table that is too large to hold for the few rows that a step reads."""
        table = self.checkpoint.take(f"{self.prefix}{name}.weight", (rows, width))
        return self.checkpoint.row_reader(table)

    def vocabulary(self, name: str, tokens: int, width: int) -> Matrix:
        """An embedding table or an output head."""
        rank, size = self.sharding.rank, self.sharding.size
        shares = [feature_share(tokens, each, size) for each in range(size)]
        scope = replace(self, may_round=False)
        own = scope._load(*scope._parts([Outputs(name, tokens, [shares[rank]])], width, bias=False))
        return SplitByVocabulary(own, shares) if size > 1 else own

    def feed_forward(
        self,
        ups: Sequence[str],
        down: str,
        width: int,
        inner: int,
        outputs: int,
        bias: bool,
        is_fused: bool = False,
    ) -> tuple[Matrix, Matrix]:
        """Returns the up projection and the down one.

        The first is gated if it has two names, or one that `is_fused` of a gate and an up part.
        """
        own = self.own_features(inner)
        runs = [own, shifted(own, inner)] if is_fused else [own]
        layers = [Outputs(name, inner * len(runs), runs) for name in ups]
        up = self.stacked(layers, width, bias, gated=is_fused or len(ups) == 2)
        return up, self.by_inputs(down, outputs, inner, own, bias)

    def experts(self, width: int, inner: int, bias: bool, scales: Floats) -> Experts:
        """Numbered gated MLPs, one for each of the factors in `scales`."""
        own, ups, downs = self.own_features(inner), [], []
        layers = [Outputs(name, inner, [own]) for name in ("gate_proj", "up_proj")]
        for number in range(len(scales)):
            scope = replace(self / number, adaptable=None, may_round=False)
            parts, biases = scope._parts(layers, width, bias)
            if len({p.scheme if isinstance(p, QuantizedMatrix) else None for p in parts}) > 1:
                raise ModelError(f"{scope.prefix}gate_proj and up_proj are in different formats")
            ups.append(scope._load(parts, biases, gated=True))
            down = scope.by_inputs("down_proj", width, inner, own, bias)
            downs.append(down.own if isinstance(down, SplitByInputs) else down)
        experts: Experts = self.ops.load_experts(ups, downs, scales)
        return SplitExperts(experts) if self.sharding.size > 1 else experts

    def attention(
        self,
        qkv: Sequence[str],
        out: str,
        heads: Heads,
        width: int,
        qkv_bias: bool,
        out_bias: bool,
        is_cached: bool,
        is_gated: bool = False,
    ) -> tuple[Heads, Matrix, Matrix]:
        """This rank's heads; their queries, keys and values side by side; and the layer out.

        `qkv` names one layer that stacks them, or three, of which the later ones may be "" for
        none. If it `is_gated`, the first has a gate after each head. Gates follow the queries.
        """
        scope = self.of_decoder() if is_cached else self
        size, (wide, narrow, _) = heads.size, heads.widths
        own = scope.own_heads(heads.query, heads.kv)
        query, kv = features(own.query, size), features(own.kv, size)
        if len(qkv) == 1:
            runs = [query, shifted(kv, wide), shifted(kv, wide + narrow)]
            layers = [Outputs(qkv[0], wide + 2 * narrow, runs)]
        else:
            pairs = [shifted(range(size), (2 * h + i) * size) for i in (0, 1) for h in own.query]
            layers = [
                Outputs(qkv[0], wide * (1 + is_gated), pairs if is_gated else [query], size),
                Outputs(qkv[1], narrow, [kv], rotated_head_dim=size),
                Outputs(qkv[2], narrow, [kv]),
            ]
        stacked = scope.stacked([layer for layer in layers if layer.name], width, qkv_bias)
        if is_cached and self.sharding.size > 1:
            self.sharding.kv_heads = len(own.kv)
        back = scope.by_inputs(out, width, wide, query, out_bias, own.is_spare)
        return Heads(len(own.query), len(own.kv), size), stacked, back

    def own_heads(self, query: int, kv: int) -> HeadShare:
        return head_share(query, kv, *self._place())

    def own_features(self, count: int) -> range:
        return feature_share(count, *self._place())

    def stacked(
        self,
        layers: Sequence[Outputs],
        inputs: int | tuple[int, ...],
        bias: bool = False,
        gated: bool = False,
    ) -> Matrix:
        parts, biases = self._parts(layers, inputs, bias)
        matrix = self._load_layer(layers[0].name, parts, biases, gated)
        if not (self.adaptable and isinstance(inputs, int)):
            return matrix
        places, first = [], 0
        for name, outputs, runs, _ in layers:
            shape, rows = LayerShape(outputs, inputs, self.is_decoder), np.concatenate(runs)
            places.append(Place(self.prefix + name, shape, rows, range(inputs), first))
            first += len(rows)
        return self.adaptable.add(matrix, places)

    def by_inputs(
        self, name: str, outputs: int, inputs: int, own: range, bias: bool, is_spare: bool = False
    ) -> Matrix:
        """A layer that takes each rank's `own` features. A spare rank adds zeros to the sum."""
        if self._place()[1] == 1:
            return self.stacked([Outputs(name, outputs, [range(outputs)])], inputs, bias)
        part = cut_columns(cast(Stored, self._weight(name, (outputs, inputs))), own)
        if is_spare:
            part = _InMemory(np.zeros(part.shape, np.float32))
        biases = self.array(f"{name}.bias", outputs) if bias else None
        matrix = self._load_layer(name, [part], None if self.sharding.rank else biases)
        if self.adaptable:
            shape, columns = (
                LayerShape(outputs, inputs, self.is_decoder),
                range(0) if is_spare else own,
            )
            matrix = self.adaptable.add(
                matrix, [Place(self.prefix + name, shape, np.arange(outputs), columns)]
            )
        return SplitByInputs(matrix)

    def unstacked(self, weight: str, bias: str, count: int, size: int) -> list[Matrix]:
        """Square layers on different inputs, which one weight and one bias tensor stack."""
        stored = self.checkpoint.take(self.prefix + weight, (count * size, size))
        biases = self.array(bias, count * size)
        return [
            self._load([cut_rows(stored, range(start, start + size))], biases[start : start + size])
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

    def _place(self) -> tuple[int, int]:
        """Returns this rank's number among those that split a layer, and their count."""
        own = self.sharding
        return (own.rank, own.size) if self.is_decoder or own.splits_towers else (0, 1)

    def _is_int8(self, layer: str) -> bool:
        """Whether the layer is multiplied in rotated bytes, for either option that asks for it."""
        name, quantizer = f"{self.prefix}{layer}.weight", self.quantizer
        is_w8a8 = quantizer and self.rounds_inputs is not False and quantizer.wants_int8(name)
        return self.may_round and bool(is_w8a8 or (self.has_int8_towers and not self.is_decoder))

    def _weight(self, layer: str, shape: tuple[int, ...], rotated_head_dim: int = 0) -> Whole:
        name = f"{self.prefix}{layer}.weight"
        tensor = self.checkpoint.take(name, shape)
        if not isinstance(tensor, StoredTensor):
            return tensor
        reorders = rotated_head_dim and self.checkpoint.rotates_neighbours
        ordered = HalfSplit(tensor, rotated_head_dim) if reorders else tensor
        if self.quantizer and not self._is_int8(layer):
            return self.quantizer(name, ordered)
        return ordered

    def _parts(
        self, layers: Sequence[Outputs], inputs: int | tuple[int, ...], bias: bool
    ) -> tuple[list[Part], Floats | None]:
        row = (inputs,) if isinstance(inputs, int) else inputs
        parts, biases = [], []
        for name, outputs, runs, rotated_head_dim in layers:
            whole = self._weight(name, (outputs, *row), rotated_head_dim)
            parts += [cut_rows(whole, run) for run in runs]
            if bias:
                biases.append(self.array(f"{name}.bias", outputs)[np.concatenate(runs)])
        return parts, np.concatenate(biases) if bias else None

    def _load_layer(
        self, layer: str, parts: Sequence[Part], bias: Floats | None, gated: bool = False
    ) -> Matrix:
        """`layer` names the first of the parts."""
        if not self._is_int8(layer):
            return self._load(parts, bias, gated)
        plain = [_InMemory(values_of(p)) if isinstance(p, QuantizedMatrix) else p for p in parts]
        self.sharding.held_bytes += sum(math.prod(part.shape) for part in parts)
        try:
            return self.ops.load_matrix(plain, bias, gated, "int8")
        except FloatingPointError:
            others = " or one stacked with it" * (len(parts) > 1)
            name = f"{self.prefix}{layer}.weight{others}"
            raise ModelError(f"tensor {name} holds NaN or infinity") from None

    def _load(
        self, parts: Sequence[Part], bias: Floats | None = None, gated: bool = False
    ) -> Matrix:
        parts = [self._for_product(part) for part in parts]
        self.sharding.held_bytes += sum(loaded_bytes(part, self.ops.precision) for part in parts)
        return self.ops.load_matrix(
            parts, bias, gated, "int16" if self.may_round and self.ops.has_int16 else None
        )

    def _for_product(self, part: Part) -> Part:
        if not isinstance(part, QuantizedMatrix):
            return part
        rounds = part.expects_rounded_inputs if self.rounds_inputs is None else self.rounds_inputs
        return with_rounded_inputs(part) if rounds else part


def features(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


@dataclass(frozen=True)
class _InMemory:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def pieces(self) -> Iterator[Array]:
        yield self.values
