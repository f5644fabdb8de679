"""llama.cpp's own tools, from the source tree and the programs that the environment names."""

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
PROGRAMS = Path(os.environ.get("FOVEAL_LLAMA_CPP_BIN", "/nonexistent"))
needs_programs = pytest.mark.skipif(
    not PROGRAMS.is_dir(), reason="FOVEAL_LLAMA_CPP_BIN names no folder of programs"
)


def run(program, *arguments):
    done = subprocess.run([PROGRAMS / program, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]


def score(model, text, passages, length):
    """Yields each passage's token ids, and llama.cpp's logprobs of every token at each position
    of its second half, but for the first. They are exact to 2^-12, down to 16 below the largest."""
    saved = text.with_suffix(".logprobs")
    sizes = ["--ctx-size", length, "--batch-size", length, "--chunks", passages]
    # From 32 rows on, a build with BLAS would decode the weights, and skip llama.cpp's own kernels.
    sizes += ["--ubatch-size", 16, "--threads", 1]  # Its threads would spin beside other tests.
    run("llama-perplexity", "--model", model, "--file", text, "--save-all-logits", saved, *sizes)
    with saved.open("rb") as file:
        assert file.read(8) == b"_logits_"
        length, vocabulary, passages = np.fromfile(file, np.int32, 3)
        row = np.dtype(
            [("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)]
        )
        for ids in np.fromfile(file, np.int32, passages * length).reshape(passages, length):
            rows = np.fromfile(file, row, length - 1 - length // 2)
            yield ids.tolist(), rows["least"][:, None] + rows["step"][:, None] * rows["steps"]
    saved.unlink()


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
    if kind.name == "IQ1_M":  # Its float lies in the top nibbles of four words.
        blocks[..., 55] = blocks[..., 55] & 15 | 0x10
        blocks[..., 53] &= 0x7F
        return blocks.reshape(*shape[:-1], -1)
    first = {"Q2_K": 40, "Q3_K": 54, "Q6_K": 104, "TQ1_0": 26, "TQ2_0": 32}.get(kind.name, 0)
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
