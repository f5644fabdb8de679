"""Embeds texts of mixed length, in turns with sentence-transformers, ONNX Runtime and llama.cpp.

Each engine runs in a process of its own, and is timed from texts to vectors, once it is warm.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from benchmarks.common.flags import count, new_parser, not_skipped
from benchmarks.common.measuring import heading, in_new_process, in_turns, row, spread, timed
from benchmarks.common.servers import converted, llama_server
from benchmarks.common.workloads import EMBEDDER
from foveal import LLM
from foveal.utils import system

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32  # sentence-transformers' default. ONNX Runtime gets the same batches, sorted by length.
THREADS = system.usable_cores()
Embed = Callable[[list[str]], object]

parser = new_parser(__doc__, "--llama-cpp", "--skip", rounds=3)
parser.add_argument("--texts", type=count, default=2000)


def make_texts(number: int) -> list[str]:
    """Runs of English from Python's own help: from queries of 3 words to passages of 170."""
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(3), np.log(170), number)).astype(int)
    starts = rng.integers(0, len(words) - 170, number)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def foveal(options: dict[str, str], *_: object) -> Embed:
    llm = LLM(EMBEDDER, **options)
    return lambda texts: [out.outputs.embedding for out in llm.embed(texts, use_tqdm=False)]


def sentence_transformers(dtype: str, *_: object) -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(EMBEDDER, device="cpu", model_kwargs={"dtype": dtype})
    return lambda texts: model.encode(texts, batch_size=BATCH)


def onnxruntime(batch: int, *_: object) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> object:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, ids)]), np.empty((len(texts), 384), np.float32)
        for group in np.split(order, range(batch, len(order), batch)):
            longest = len(ids[group[-1]])
            padded = np.array([ids[i] + [0] * (longest - len(ids[i])) for i in group])
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * padded}
            vectors[group] = (session.run(None, inputs)[0] * mask[..., None].astype("f")).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def llama_cpp(form: str, source: Path, stack: ExitStack) -> Embed:
    model = snapshot_download(EMBEDDER, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    file = converted(source, model, Path(folder, "model.gguf"), "--outtype", form)
    flags = f"--embeddings -t {THREADS} -np 8 -c 4096 --cache-ram 0".split()
    server = stack.enter_context(llama_server(source, "-m", file, *flags))
    ask = partial(server.read, "/v1/embeddings")
    return lambda texts: [each["embedding"] for each in json.loads(ask({"input": texts}))["data"]]


ENGINES = {
    "sentence-transformers, float32": (sentence_transformers, "float32"),
    "sentence-transformers, bfloat16": (sentence_transformers, "bfloat16"),
    "ONNX Runtime, batches of 32": (onnxruntime, BATCH),
    "ONNX Runtime, batches of 8": (onnxruntime, 8),
    "llama.cpp, F16": (llama_cpp, "f16"),
    "llama.cpp, F32": (llama_cpp, "f32"),
    "Foveal": (foveal, {}),
    "Foveal, float32": (foveal, {"dtype": "float32"}),
    "Foveal, w8a8": (foveal, {"quantization": "w8a8"}),
}


def measure(name: str, number: int, source: Path | None) -> tuple[float, np.ndarray]:
    """The texts a second, and the vectors."""
    (engine, form), texts = ENGINES[name], make_texts(number)
    with ExitStack() as stack:
        embed = engine(form, source, stack)
        embed(texts[:64])
        seconds, vectors = timed(embed, texts)
    return number / seconds, np.array(vectors, float)


def main(texts: int, rounds: int, llama_cpp: Path | None, skip: list[str]) -> None:
    names = not_skipped(ENGINES, skip, llama_cpp)
    sides = in_turns(lambda name, _: in_new_process(measure, name, texts, llama_cpp), names, rounds)
    print(heading("Engine", "Texts a second: median (range)", f"Least cosine to {names[0]}"))
    _, reference = sides[0][0]
    for name, side in zip(names, sides, strict=True):
        rates, vectors = zip(*side, strict=True)
        print(row(name, spread(rates, ".0f"), f"{(vectors[0] * reference).sum(1).min():.5f}"))
