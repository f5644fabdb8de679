"""Writes a checkpoint in NF4, as transformers would save it."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from foveal.backends.ops import Ops
from foveal.errors import InputError, ModelError
from foveal.hub.layout import NAMED_TEMPLATES
from foveal.hub.settings import Settings
from foveal.weights.quant.bitsandbytes import nf4
from foveal.weights.quant.bitsandbytes.blocks import pack_nibbles
from foveal.weights.quant.bitsandbytes.stored import STATE
from foveal.weights.quant.in_flight import Quantizer, attention_outputs
from foveal.weights.safetensors_file import PIECE_BYTES, StoredTensor
from foveal.weights.safetensors_writer import TensorInfo, Writer

TORCH_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Other copies of the weights, and their indexes.
NOT_COPIED = (
    ".safetensors",
    ".index.json",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".h5",
    ".msgpack",
    ".onnx",
    "adapter_config.json",  # The adapter's weights stay behind too.
)
ZERO_CODE = int(np.argmin(np.abs(nf4.TABLE)))


def save_nf4(source: Path, tensors: Mapping[str, StoredTensor], out: Path, ops: Ops) -> None:
    """`out` appears whole, or not at all."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists already, and is not an empty folder")
    out = out.resolve()
    draft = out.with_name(f".{out.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
        _write_weights(tensors, draft / "model.safetensors", ops)
        for path in [*source.iterdir(), *source.glob(NAMED_TEMPLATES)]:
            if path.is_file() and not path.name.endswith(NOT_COPIED):
                (copy := draft / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        config = Settings.read(source / "config.json").values
        config = {**config, "quantization_config": _describe(tensors)}
        (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        draft.rename(out)
    except OSError as error:
        raise ModelError(f"{out} cannot be written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _describe(tensors: Mapping[str, StoredTensor]) -> dict[str, object]:
    skipped = [name.removesuffix(".weight") for name in attention_outputs(tensors)]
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


def _write_weights(tensors: Mapping[str, StoredTensor], path: Path, ops: Ops) -> None:
    quantizer = Quantizer(ops, {name: tensor.shape for name, tensor in tensors.items()})
    entries = {name: TensorInfo(t.dtype, t.shape, t.size) for name, t in tensors.items()}
    for name, shape in quantizer.shapes.items():
        packed, blocks = (-(-math.prod(shape) // n) for n in (2, nf4.BLOCKSIZE))
        state = len(_state(tensors[name]))
        entries[name] = TensorInfo("U8", (packed, 1), packed)
        entries[f"{name}.absmax"] = TensorInfo("F32", (blocks,), 4 * blocks)
        entries[f"{name}.quant_map"] = TensorInfo("F32", nf4.TABLE.shape, nf4.TABLE.nbytes)
        entries[f"{name}{STATE}nf4"] = TensorInfo("U8", (state,), state)

    with quantizer, path.open("wb") as file:
        writer = Writer(file, entries)
        for name, tensor in tensors.items():
            if not isinstance(matrix := quantizer(name, tensor), nf4.NF4):
                for start in range(0, tensor.size, PIECE_BYTES):
                    writer.append(
                        name, tensor.read_bytes(start, min(PIECE_BYTES, tensor.size - start))
                    )
                continue
            for codes, scales in matrix.flat_pieces():
                writer.append(name, pack_nibbles(codes, padding=ZERO_CODE))
                writer.append(f"{name}.absmax", scales)
            writer.append(f"{name}.quant_map", nf4.TABLE)
            writer.append(f"{name}{STATE}nf4", np.frombuffer(_state(tensor), np.uint8))


def _state(tensor: StoredTensor) -> bytes:
    state = {
        "quant_type": "nf4",
        "blocksize": nf4.BLOCKSIZE,
        "dtype": TORCH_DTYPES.get(tensor.dtype),
    }
    return json.dumps(state | {"shape": tensor.shape}).encode()
