"""Quantizes a 16-bit checkpoint's linear layers while they load."""

import math
import re
from collections.abc import Mapping
from typing import Any

from foveal.backends.backend import Backend
from foveal.backends.quantized import QuantizedMatrix
from foveal.weights.mistral import Plain
from foveal.weights.quant.bitsandbytes.nf4 import NF4
from foveal.weights.quant.nearest import GROUP, W4A16, W8A8, W8A16, Fp8, Nearest

# By the value of the option `quantization`: the matrix, and its name on the progress bar.
METHODS: dict[str, tuple[type[NF4 | Nearest], str]] = {
    "w8a16": (W8A16, "8 bits"),
    "w8a8": (W8A8, "8 bits"),
    "w4a16": (W4A16, "4 bits"),
    "fp8": (Fp8, "FP8"),
    "bitsandbytes": (NF4, "NF4"),
}
# A tower and its connector are small beside the decoder, and read text badly in 4 bits.
TOWER = re.compile(r".*(vision|visual|vpm|resampler|connector|projector|merger).*")
# Keys and values are a small part of most decoders, and cause a third of their error in 4 bits.
KEYS_AND_VALUES = re.compile(r".*\.[kv]_proj\.weight")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens\w*|pos_embed|\w*embeddings?)\.weight")
ROUTER = re.compile(r".*\.mlp\.(gate|router)\.weight")
HEAD = re.compile(r"(.*\.)?lm_head\.weight")


def linear_weights(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Each plain linear layer's but the head's, as in transformers, and each expert's too."""
    inside_attention = set(attention_outputs(shapes))
    return [
        name
        for name, shape in shapes.items()
        if name.endswith(".weight")
        and len(shape) == 2
        and name not in inside_attention
        and not any(kept.fullmatch(name) for kept in (EMBEDDING, HEAD, ROUTER))
    ]


def attention_outputs(names: Mapping[str, object]) -> list[str]:
    """The weights that PyTorch's own multi-head attention reads without calling their layers."""
    stacked = "in_proj_weight"
    return [f"{n.removesuffix(stacked)}out_proj.weight" for n in names if n.endswith(stacked)]


class Quantizer:
    """Knows which tensors to quantize, and shows its progress through them."""

    def __init__(
        self, ops: Backend, shapes: Mapping[str, tuple[int, ...]], method: str = "bitsandbytes"
    ) -> None:
        self._ops, (self._kind, self._title) = ops, METHODS[method]
        self.shapes = {name: shapes[name] for name in linear_weights(shapes)}
        self._bar: Any = None

    def __call__(self, name: str, stored: Plain) -> Plain | QuantizedMatrix:
        if name not in self.shapes:
            return stored
        is_delicate = TOWER.match(name) or KEYS_AND_VALUES.fullmatch(name)
        needs_bytes = self._kind is W4A16 and (is_delicate or stored.shape[1] % GROUP)
        return (W8A16 if needs_bytes else self._kind)(name, stored, self._ops, self.count)

    def wants_int8(self, name: str) -> bool:
        """Whether a back end's own rotated form would serve this tensor better than W8A8."""
        return self._kind is W8A8 and name in self.shapes

    def count(self, weights: int) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            total = sum(map(math.prod, self.shapes.values()))
            title = f"Quantizing to {self._title}"
            self._bar = tqdm(total=total, desc=title, unit=" weights", unit_scale=True)
        self._bar.update(weights)

    def __enter__(self) -> "Quantizer":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            if error is None:  # A model may have skipped some tensors.
                self._bar.total = self._bar.n
            self._bar.close()
