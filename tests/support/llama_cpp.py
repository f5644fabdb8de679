"""llama.cpp's own tools, from a source tree that FOVEAL_LLAMA_CPP names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

TREE = Path(os.environ.get("FOVEAL_LLAMA_CPP", "/nonexistent"))
needs_tree = pytest.mark.skipif(not TREE.is_dir(), reason="FOVEAL_LLAMA_CPP names no source tree")


def convert(*commands):
    """Each command is the converter's arguments. It is slow to start, so one process runs all."""
    lines = json.dumps([[*map(str, command)] for command in commands])
    script = Path(__file__).with_name("convert_to_gguf.py")
    done = subprocess.run([sys.executable, script, TREE, lines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def rewrite(source, path, change=lambda name, data, kind: (data, kind), metadata=(), **options):
    """Copies a file with the `gguf` package. `change` may return None to leave a tensor out."""
    reader, metadata = gguf.GGUFReader(source), dict(metadata)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    architecture = fields.pop("general.architecture").contents()
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **options)
    for key, field in fields.items():
        if (value := metadata.pop(key, field.contents())) is not None:
            writer.add_key_value(key, value, *field.types)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if changed := change(tensor.name, np.array(tensor.data), tensor.tensor_type):
            writer.add_tensor(tensor.name, changed[0], raw_dtype=changed[1])
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def decoded(name, data, kind):
    return gguf.quants.dequantize(data, kind), gguf.GGMLQuantizationType.F32


def random_blocks(shape, kind, seed=0):
    """The package cannot encode most types, so the bytes are random but for the scales' sizes."""
    rng, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    if kind.name == "MXFP4":
        blocks[..., 0] = rng.integers(119, 122, blocks.shape[:-1])
        return blocks.reshape(*shape[:-1], -1)
    first = {"Q2_K": 40, "Q3_K": 54, "Q6_K": 104}.get(kind.name, 0)
    count = 1 + (kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"))
    scales, rows = (
        blocks.view(np.float16)[..., first : first + count],
        blocks.reshape(*shape[:-1], -1),
    )
    scales[:] = rng.uniform(0.5, 1, scales.shape)
    if count == 2:  # The minima centre the weights.
        scales[..., 1] *= 2 ** (int(kind.name[1]) - 1) * (1 if weights > 32 else -1)
    scales *= (
        0.8
        * shape[-1] ** -0.5
        / gguf.quants.dequantize(rows.reshape(-1, rows.shape[-1])[:64], kind).std()
    )
    return rows
