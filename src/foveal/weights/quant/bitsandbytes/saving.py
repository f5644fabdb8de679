"""NF4 layers, as transformers would save them."""

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.utils.arrays import Array
from foveal.weights.quant.bitsandbytes import nf4
from foveal.weights.quant.bitsandbytes.blocks import pack_nibbles
from foveal.weights.quant.bitsandbytes.stored import STATE
from foveal.weights.safetensors_file import StoredTensor
from foveal.weights.safetensors_writer import TensorInfo

TORCH_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
ZERO_CODE = int(np.argmin(np.abs(nf4.TABLE)))


def describe(matrices: object, uncalled: Sequence[str], routers: object) -> dict[str, object]:
    skipped = [name.removesuffix(".weight") for name in uncalled]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": ["lm_head", *skipped],
    }


def entries(matrix: nf4.NF4, tensor: StoredTensor) -> dict[str, TensorInfo]:
    packed, blocks = (-(-math.prod(matrix.shape) // n) for n in (2, nf4.BLOCKSIZE))
    state = len(_state(tensor))
    return {
        "": TensorInfo("U8", (packed, 1), packed),
        ".absmax": TensorInfo("F32", (blocks,), 4 * blocks),
        ".quant_map": TensorInfo("F32", nf4.TABLE.shape, nf4.TABLE.nbytes),
        f"{STATE}nf4": TensorInfo("U8", (state,), state),
    }


def pieces(matrix: nf4.NF4, tensor: StoredTensor) -> Iterator[tuple[str, Array]]:
    for codes, scales in matrix.flat_pieces():
        yield "", pack_nibbles(codes, padding=ZERO_CODE)
        yield ".absmax", scales
    yield ".quant_map", nf4.TABLE
    yield f"{STATE}nf4", np.frombuffer(_state(tensor), np.uint8)


def _state(tensor: StoredTensor) -> bytes:
    state = {
        "quant_type": "nf4",
        "blocksize": nf4.BLOCKSIZE,
        "dtype": TORCH_DTYPES.get(tensor.dtype),
    }
    return json.dumps(state | {"shape": tensor.shape}).encode()
