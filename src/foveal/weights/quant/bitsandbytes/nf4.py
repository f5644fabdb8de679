"""Quantizes 16-bit layers to NF4, a few rows at a time."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from foveal.backends.ops import Ops
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats, to_float32
from foveal.weights.mistral import Plain
from foveal.weights.quant.bitsandbytes.blocks import FourBit
from foveal.weights.quant.w8a8 import W8A8

BLOCKSIZE = 64
# Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al., 2023).
# fmt: off
TABLE = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)
# fmt: on
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|\w*embeddings?)\.weight")
HEAD = re.compile(r"(.*\.)?lm_head\.weight")


def linear_weights(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The tensors that transformers would quantize: each plain linear layer's, but the head's."""
    inside_attention = set(attention_outputs(shapes))
    return [
        name
        for name, shape in shapes.items()
        if name.endswith(".weight")
        and len(shape) == 2
        and not (EMBEDDING.fullmatch(name) or HEAD.fullmatch(name) or name in inside_attention)
    ]


def attention_outputs(names: Mapping[str, object]) -> list[str]:
    """The weights that PyTorch's own multi-head attention reads without calling their layers."""
    stacked = "in_proj_weight"
    return [f"{n.removesuffix(stacked)}out_proj.weight" for n in names if n.endswith(stacked)]


class Quantizer:
    """Knows which tensors to quantize, and shows its progress through them."""

    def __init__(
        self, ops: Ops, shapes: Mapping[str, tuple[int, ...]], to_bytes: bool = False
    ) -> None:
        self.ops, self._to_bytes = ops, to_bytes
        self.shapes = {name: shapes[name] for name in linear_weights(shapes)}
        self._bar: Any = None

    def __call__(self, name: str, stored: Plain) -> "Plain | NF4 | W8A8":
        if name not in self.shapes:
            return stored
        return W8A8(name, stored, self.count) if self._to_bytes else NF4(name, stored, self)

    def count(self, weights: int) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            total = sum(map(math.prod, self.shapes.values()))
            title = f"Quantizing to {'8 bits' if self._to_bytes else 'NF4'}"
            self._bar = tqdm(total=total, desc=title, unit=" weights", unit_scale=True)
        self._bar.update(weights)

    def __enter__(self) -> "Quantizer":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            if error is None:  # A model may have skipped some tensors.
                self._bar.total = self._bar.n
            self._bar.close()


class NF4(FourBit):
    def __init__(self, name: str, stored: Plain, quantizer: Quantizer) -> None:
        super().__init__(stored.shape, TABLE, BLOCKSIZE)
        self._name, self._stored, self._quantizer = name, stored, quantizer
        self.period = math.lcm(self.period, stored.period)

    def rows(self, start: int, count: int) -> "NF4":
        return NF4(self._name, self._stored.rows(start, count), self._quantizer)

    def flat_pieces(self) -> Iterator[tuple[Array, Floats]]:
        for rows in self._whole_periods():
            codes, scales = self._quantizer.ops.quantize(rows.ravel(), TABLE, BLOCKSIZE)
            if not np.isfinite(scales).all():
                raise ModelError(f"tensor {self._name} holds NaN or infinity")
            self._quantizer.count(rows.size)
            yield codes, scales

    def _whole_periods(self) -> Iterator[Floats]:
        rest = np.empty((0, self.shape[1]), np.float32)
        for piece in map(to_float32, self._stored.pieces()):
            rows = np.concatenate([rest, piece]) if len(rest) else piece
            whole, rest = np.split(rows, [len(rows) - len(rows) % self.period])
            if len(whole):
                yield whole
        if len(rest):
            yield rest
