"""The format in which each role's weights are held and multiplied, and their loading in it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from foveal.backends.backend import Backend, Part, Rounding, loaded_bytes
from foveal.backends.grid import BLOCK
from foveal.backends.ops import Matrix, Precision
from foveal.backends.quantized import QuantizedMatrix
from foveal.options import EngineOptions
from foveal.utils.arrays import Array, Floats
from foveal.weights.quant.in_flight import METHODS, Quantizer
from foveal.weights.quant.layers import values_of
from foveal.weights.quant.rounding import with_rounded_inputs


class Role(StrEnum):
    """What a matrix is for. Whatever is outside a decoder belongs to a tower."""

    TOWER = "tower"  # Its attention and its MLPs, which are nearly all of its work.
    CONNECTOR = "connector"  # A tower's lone linear layers.
    ATTENTION = "attention"  # A recurrent mixer's layers too.
    KEYS_AND_VALUES = "KV projections"  # Those that later steps read from the cache.
    MLP = "MLP"  # A decoder's lone linear layers too.
    EXPERT = "experts"
    ROUTER = "routers"
    EMBEDDING = "embedding"
    HEAD = "head"
    # In PyTorch these are not called as linear layers, so no saved format could quantize them:
    # convolutions, bare tensors, and the weights of its own multi-head attention.
    OTHER = "other"


NEVER_QUANTIZED = {Role.ROUTER, Role.EMBEDDING, Role.HEAD, Role.OTHER}
# A tower is small beside the decoder, and reads text badly in 4 bits. Keys and values are a small
# part of most decoders, and cause a third of their error in 4 bits.
DELICATE = {Role.TOWER, Role.CONNECTOR, Role.KEYS_AND_VALUES}
# `embed` and the head's screen read none of the forms that `Rounding` names.
NEVER_ROUNDED = {Role.EMBEDDING, Role.HEAD}
ROUNDED = " with 8-bit inputs"


class Format(NamedTuple):
    method: str | None  # How plain weights are quantized while they load.
    rounding: Rounding  # For plain weights and their inputs. int8 takes the method's place.
    # Whether quantized weights get 8-bit inputs. None leaves that to their own format.
    rounds_inputs: bool | None


@dataclass(frozen=True)
class PrecisionPlan:
    """`plan[role]` is the role's format. What a checkpoint has quantized keeps its own codes."""

    precision: Precision = "bfloat16"  # That of the weights that are not quantized.
    method: str | None = None
    rounds_inputs: bool | None = False
    has_int8_tower: bool = False
    has_int16: bool = False
    has_fp8_inputs: bool = False  # A GPU rounds them itself.

    @classmethod
    def resolve(cls, options: EngineOptions, ops: Backend, is_quantized: bool) -> Self:
        """A checkpoint that `is_quantized` has left its other layers in 16 bits on purpose."""
        is_in_flight = options.quantization in METHODS and not is_quantized
        asked, on_gpu = options.quantize_activations, options.device == "cuda"
        # float32 overrides what a checkpoint's format prefers, but nothing that the user asks for.
        by_format = is_quantized and ops.precision != "float32"
        rounds = (None if by_format else options.quantization == "w8a8") if asked is None else asked
        return cls(
            ops.precision,
            options.quantization if is_in_flight else None,
            rounds_inputs=False if on_gpu else rounds,
            has_int8_tower=bool(options.mm_encoder_quantization),
            has_int16=ops.has_int16,
            has_fp8_inputs=on_gpu and bool(asked),
        )

    def __getitem__(self, role: Role) -> Format:
        method = None if role in NEVER_QUANTIZED else self.method
        if method == "w4a16" and role in DELICATE:
            method = "w8a16"
        if role in NEVER_ROUNDED:
            return Format(method, None, self.rounds_inputs)
        is_w8a8 = method == "w8a8" and self.rounds_inputs and role is not Role.EXPERT
        if is_w8a8 or (self.has_int8_tower and role is Role.TOWER):
            return Format("w8a8", "int8", True)
        return Format(method, "int16" if self.has_int16 else None, self.rounds_inputs)

    def __str__(self) -> str:
        def text(method: str | None, rounding: Rounding, rounds_inputs: bool | None) -> str:
            if rounding == "int8" or not method:
                return rounding or self.precision
            return method + ROUNDED * bool(rounds_inputs)

        return _by_format({role: text(*self[role]) for role in Role})


class Loader:
    """Hands matrices to a back end as a plan says, and keeps an account of them."""

    def __init__(self, ops: Backend, plan: PrecisionPlan, quantizer: Quantizer) -> None:
        self.ops, self.plan, self.quantizer = ops, plan, quantizer
        self.roles: dict[str, Role] = {}  # By the name of each layer's weight.
        self.held_bytes = 0
        self._formats: defaultdict[Role, set[str]] = defaultdict(set)

    def load_matrix(
        self, parts: Sequence[tuple[Role, Part]], bias: Floats | None = None, gated: bool = False
    ) -> Matrix:
        """The roles that one matrix stacks may differ in their methods alone."""
        _, rounding, rounds_inputs = self.plan[parts[0][0]]
        ready = []
        for role, part in parts:
            if isinstance(part, QuantizedMatrix) and rounding == "int8":
                part = InMemory(values_of(part))
            elif isinstance(part, QuantizedMatrix):
                rounds = part.expects_rounded_inputs if rounds_inputs is None else rounds_inputs
                part = with_rounded_inputs(part) if rounds else part
            ready.append(part)
            size = loaded_bytes(part, self.plan.precision)
            self.held_bytes += math.prod(part.shape) if rounding == "int8" else size
            self._formats[role].add(self._format_of(part, rounding))
        return self.ops.load_matrix(ready, bias, gated, rounding)

    def summary(self) -> str:
        """Says what each role has really got, which a checkpoint's own formats decide too."""
        own = self._formats
        return _by_format({role: " or ".join(sorted(own[role])) for role in Role if role in own})

    def _format_of(self, part: Part, rounding: Rounding) -> str:
        if not isinstance(part, QuantizedMatrix):
            return rounding or self.plan.precision
        is_rounded = bool(part.scheme.input_block or self.plan.has_fp8_inputs)
        bits = part.scheme.code_bytes(BLOCK) * 8 / BLOCK
        return ("FP8" if part.scheme.is_fp8 else f"{bits:g} bits") + ROUNDED * is_rounded


@dataclass(frozen=True)
class InMemory:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def pieces(self) -> Iterator[Array]:
        yield self.values


def _by_format(formats: Mapping[Role, str]) -> str:
    roles = defaultdict(list)
    for role, text in formats.items():
        roles[text].append(role)
    return "; ".join(
        f"{', '.join(own) if len(roles) > 1 else 'all weights'} in {text}"
        for text, own in roles.items()
    )
