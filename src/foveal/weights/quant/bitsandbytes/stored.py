"""Finds the quantized layers of a checkpoint by their tensors, and never by its skip list."""

import json
import math
import re
import reprlib
from collections.abc import Iterator

import numpy as np

from foveal.backends.bit_packing import SIGNED_BYTES
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantScheme
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.utils.arrays import Array, Floats
from foveal.weights.quant.bitsandbytes.nf4 import FourBit, unpack_nibbles
from foveal.weights.quant.layers import Grid, Layer, RowMajor, Stored, checked
from foveal.weights.safetensors_file import PIECE_BYTES, StoredTensor

STATE = ".quant_state.bitsandbytes__"
SIDE_TENSORS = re.compile(
    r"(.*)\.(?:SCB|weight_format|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))"
)
MAX_STATE_BYTES = 1 << 16
MAX_NUMBER = 1 << 30


class Stored4Bit(FourBit):
    def __init__(self, layer: Layer) -> None:
        self.name = f"{layer.name}.weight"
        state = _read_state(layer)
        shape, blocksize = tuple(state.sizes("shape", [])), state.size("blocksize")
        if len(shape) != 2 or not all(shape):
            raise ModelError(f"{state.origin}: {list(shape)} is not the shape of a linear layer")
        super().__init__(shape, _finite(layer.take(".weight.quant_map", 16)), blocksize)

        count = math.prod(shape)
        self._packed = packed = layer.tensors.pop(".weight")
        if packed.size != (count + 1) // 2:  # Under any quant_storage, these are the same bytes.
            raise ModelError(
                f"tensor {self.name} has {packed.size} bytes, "
                f"but 4-bit weights of shape {list(shape)} take {(count + 1) // 2}"
            )
        blocks = -(-count // blocksize)
        self._nested = None
        if "nested_blocksize" not in state.values:
            self._absmax = layer.take(".weight.absmax", blocks)
            return
        if "nested_offset" not in state.values:
            raise ModelError(f"{state.origin}: nested_offset is missing")
        group = state.size("nested_blocksize")
        self._absmax = layer.take(".weight.absmax", blocks, "U8")
        self._nested = (
            layer.take(".weight.nested_quant_map", 256),
            layer.take(".weight.nested_absmax", -(-blocks // group)),
            group,
            state.get("nested_offset", 0.0),
        )

    def flat_pieces(self) -> Iterator[tuple[Array, Floats]]:
        first, scales = self.first_row * self.shape[1], self._scales()
        end = first + math.prod(self.shape)
        period = self.period * self.shape[1]
        step = (PIECE_BYTES // period + 1) * period
        for start in range(first, end, step):
            size = min(step, end - start)
            codes = unpack_nibbles(self._packed.read_bytes(start // 2, (size + 1) // 2))
            yield codes[:size], scales[start // self.blocksize :]

    def _scales(self) -> Floats:
        if self._nested is None:
            return _finite(self._absmax)
        table, outer, group, offset = self._nested
        codes = self._absmax.read_bytes()
        scales = _finite(table)[codes] * _finite(outer)[np.arange(len(codes)) // group]
        return checked(scales + np.float32(offset), self._absmax.name)


def _int8(layer: Layer) -> QuantizedMatrix:
    """LLM.int8. Only its weights are quantized here, so a result does not depend on its batch."""
    codes = layer.matrix(".weight", "I8")
    (outputs, inputs), largest = codes.shape, layer.take(".SCB", codes.shape[0])
    order = layer.tensors.pop(".weight_format", None)
    if order and order.read_bytes().any():
        raise ModelError(f"tensor {order.name} is not 0: only weights in row order are supported")
    scales = Grid(Factor("F32", inputs), lambda: _finite(largest)[:, None] / np.float32(127))
    matrix = RowMajor(layer, (outputs, inputs), QuantScheme(8, ()), [scales])
    return matrix.stored_in(codes, SIGNED_BYTES)


def gather_layers(tensors: dict[str, StoredTensor]) -> dict[str, Stored]:
    """The tensors, with each quantized weight and its side tensors made into one matrix."""
    gathered: dict[str, Stored] = dict(tensors)
    layers: dict[str, Layer] = {}
    for name, tensor in tensors.items():
        if side := SIDE_TENSORS.fullmatch(name):
            layers.setdefault(side[1], Layer(side[1], {})).tensors[name[len(side[1]) :]] = tensor
            del gathered[name]
        elif name.endswith(".weight") and tensor.dtype in ("U8", "I8") and len(tensor.shape) == 2:
            layers.setdefault(prefix := name.removesuffix(".weight"), Layer(prefix, {}))
    for prefix, layer in layers.items():
        if (weight := tensors.get(f"{prefix}.weight")) is None:
            raise ModelError(f"tensor {prefix}.weight is missing, though its quant state is there")
        layer.tensors[".weight"] = weight
        is_int8 = weight.dtype == "I8" and not any(
            key.startswith(".weight.") for key in layer.tensors
        )
        gathered[f"{prefix}.weight"] = _int8(layer) if is_int8 else Stored4Bit(layer)
        for extra in layer.tensors.values():
            raise ModelError(f"tensor {extra.name} does not go with its layer's quant state")
    return gathered


def _read_state(layer: Layer) -> Settings:
    suffix = next((suffix for suffix in layer.tensors if STATE in suffix), None)
    if suffix is None:
        raise ModelError(f"tensor {layer.name}.weight is quantized, but its quant state is missing")
    tensor = layer.tensors.pop(suffix)
    try:
        values = json.loads(tensor.read_bytes(0, min(tensor.size, MAX_STATE_BYTES)).tobytes())
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ModelError(f"tensor {tensor.name} does not hold a JSON object")
    state, kind = Settings(values, f"tensor {tensor.name}"), suffix.partition(STATE)[2]
    if kind not in ("nf4", "fp4") or state.get("quant_type", kind) != kind:
        raise ModelError(f"{state.origin}: its name and its quant_type must both be nf4, or fp4")
    if values.get("nested_offset", 0) is None and "nested_blocksize" in values:
        raise ModelError(f"{state.origin}: nested_offset is missing")
    # JSON's numbers have any size, and the kernels count in 32 bits.
    for key in ("blocksize", "nested_blocksize", "nested_offset"):
        value = values.get(key)
        if isinstance(value, bool) or (isinstance(value, int | float) and abs(value) > MAX_NUMBER):
            raise ModelError(f"{state.origin}: {key} cannot be {reprlib.repr(value)}")
    return state


def _finite(tensor: StoredTensor) -> Floats:
    return checked(tensor.read(), tensor.name)
