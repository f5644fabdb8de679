"""Embeds texts of mixed length, in turns with sentence-transformers, ONNX Runtime and llama.cpp.

Each engine runs in a process of its own, and is timed from texts to vectors, once it is warm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.common.servers import llama_server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32  # sentence-transformers' default. ONNX Runtime gets the same batches, sorted by length.
THREADS = len(os.sched_getaffinity(0))

Embed = Callable[[list[str]], object]


def make_texts(number: int) -> list[str]:
    """Runs of English from Python's own help: from queries of 3 words to passages of 170."""
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(3), np.log(170), number)).astype(int)
    starts = rng.integers(0, len(words) - 170, number)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


@contextmanager
def foveal(form: str, _: Path | None) -> Iterator[Embed]:
    from foveal import LLM

    llm = LLM(
        MODEL, **{"default": {}, "float32": {"dtype": form}}.get(form, {"quantization": form})
    )
    yield lambda texts: [out.outputs.embedding for out in llm.embed(texts, use_tqdm=False)]


@contextmanager
def sentence_transformers(dtype: str, _: Path | None) -> Iterator[Embed]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype})
    yield lambda texts: model.encode(texts, batch_size=BATCH)


@contextmanager
def onnxruntime(batch: str, _: Path | None) -> Iterator[Embed]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> object:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, ids)]), np.empty((len(texts), 384), np.float32)
        for group in np.split(order, range(int(batch), len(order), int(batch))):
            longest = len(ids[group[-1]])
            padded = np.array([ids[i] + [0] * (longest - len(ids[i])) for i in group])
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * padded}
            vectors[group] = (session.run(None, inputs)[0] * mask[..., None].astype("f")).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    yield embed


@contextmanager
def llama_cpp(form: str, source: Path | None) -> Iterator[Embed]:
    from huggingface_hub import snapshot_download

    assert source
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.gguf"
        model = snapshot_download(
            MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
        )
        convert = [sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", form]
        subprocess.run([*convert, "--outfile", file], check=True, capture_output=True)
        flags = f"--embeddings -t {THREADS} -np 8 -c 4096 --cache-ram 0".split()

        def embed(texts: list[str]) -> object:
            body = json.dumps({"input": texts}).encode()
            with urllib.request.urlopen(f"{url}/v1/embeddings", body) as reply:
                return [row["embedding"] for row in json.load(reply)["data"]]

        with llama_server(source, "-m", file, *flags) as url:
            yield embed


ENGINES = {
    "sentence-transformers, float32": (sentence_transformers, "float32"),
    "sentence-transformers, bfloat16": (sentence_transformers, "bfloat16"),
    "ONNX Runtime, batches of 32": (onnxruntime, str(BATCH)),
    "ONNX Runtime, batches of 8": (onnxruntime, "8"),
    "llama.cpp, F16": (llama_cpp, "f16"),
    "llama.cpp, F32": (llama_cpp, "f32"),
    "Foveal": (foveal, "default"),
    "Foveal, float32": (foveal, "float32"),
    "Foveal, w8a8": (foveal, "w8a8"),
}


def measure(name: str, flags: argparse.Namespace) -> None:
    (engine, form), texts = ENGINES[name], make_texts(flags.texts)
    with engine(form, flags.llama_cpp) as embed:
        embed(texts[:64])
        start = time.perf_counter()
        vectors = embed(texts)
        np.savez(flags.save, seconds=time.perf_counter() - start, vectors=np.array(vectors, "f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="its source, with build/bin/llama-server")
    parser.add_argument("--skip", nargs="*", default=[], help="engines with these in their names")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.engine:
        return measure(flags.engine, flags)
    skipped = flags.skip + ["llama.cpp"] * (not flags.llama_cpp)
    names = [name for name in ENGINES if not any(word in name for word in skipped)]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    vectors = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names * flags.rounds:
            own = ["--engine", name, "--save", file := f"{folder}/result.npz"]
            subprocess.run([sys.executable, *sys.argv, *own], check=True, stderr=subprocess.DEVNULL)
            with np.load(file) as result:
                seconds[name].append(float(result["seconds"]))
                vectors[name] = result["vectors"]
    print(
        f"| Engine | Texts a second: median (range) | Least cosine to {names[0]} |\n|---|---|---|"
    )
    for name in names:
        rates = flags.texts / np.array(seconds[name])
        cosine = (vectors[name].astype(float) * vectors[names[0]]).sum(1).min()
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"| {name} | {np.median(rates):.0f} ({spread}) | {cosine:.5f} |")
    return None


if __name__ == "__main__":
    main()
