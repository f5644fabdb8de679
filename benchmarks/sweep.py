"""Times each feature through each way in, on a small and a large input, at 1, 2, 5 and 16 at once.

A cell is the limit's share of the time that the requests took. The limit is their prompts'
arithmetic at the machine's peak, and then for each step the slower of its bytes and its
arithmetic. A job picks its own pace, so it gets 16 requests. Its model's loading is left out.
"""

import io
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, row, timed
from benchmarks.common.servers import NO_ACCESS_LOG, Server, foveal_server
from benchmarks.common.workloads import (
    CHAT,
    COMPLETIONS,
    EMBEDDER,
    LM,
    PHOTO,
    QUESTION,
    RERANKER,
    SMOL,
    SMOL_TILE_FLOPS,
    VIDEO_VLM,
    Shape,
    asking,
    token_request,
)
from benchmarks.compare import PLAIN, save_adapter
from foveal import LLM, LoRARequest, SamplingParams, run_batch
from foveal.bench.datasets import data_url
from foveal.bench.limits import HardwareLimits, measure_limits
from foveal.sampling_params import StructuredOutputsParams
from foveal.utils import system
from foveal.worker.worker import Worker
from tests.support.engines import engine_of

AT_ONCE = (1, 2, 5, 16)
ANSWER, CONTEXT = 32, 16_000
MINILM = Shape(6, 384, 1024, 12, 12, 0, head_size=32)  # Its MLP is as large as a gated one of 1024.
WORDS = ["the", "cat", "sat", "on", "warm", "stone", "while", "rain", "fell"]  # A token each.
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 64}
LIBRARIES = "fastapi, huggingface_hub, jinja2, numpy, tokenizers, uvicorn"
# Of the models whose weights a step does not all read.
STEP_BYTES = {VIDEO_VLM: 2 * (SMOL.weights + SMOL.vocabulary * SMOL.width)}
STEP_BYTES |= dict.fromkeys((EMBEDDER, RERANKER), 2 * MINILM.weights)
Body = dict[str, Any]


class Input(NamedTuple):
    route: str
    body: Callable[[int], Body]  # Each seed gives a body that no cache can help.
    flops: float  # Before the first token.
    context: int = 0  # The tokens that each step attends to.
    steps: int = 0
    is_cached: bool = False  # All bodies share their start, so they need a warm engine.


class Feature(NamedTuple):
    inputs: dict[str, Input]
    options: dict[str, Any] = {}  # noqa: RUF012
    model: str = LM
    has_int8: bool = False  # Its layers' products then count half.


def completion(tokens: int, shared: int = 0, **fields: Any) -> Input:
    def body(seed: int) -> Body:
        prompt = [*token_request(1, shared).prompt, *token_request(seed, tokens).prompt]
        return {
            "prompt": prompt,
            "max_tokens": ANSWER,
            "ignore_eos": True,
            "temperature": 0,
        } | fields

    flops = SMOL.flops(shared + tokens) - SMOL.flops(shared)
    return Input(COMPLETIONS, body, flops, shared + tokens, ANSWER - 1, shared > 0)


def completions(**fields: Any) -> dict[str, Input]:
    return {f"{tokens} tokens": completion(tokens, **fields) for tokens in (32, 512)}


def video(frames: int) -> Input:
    def body(seed: int) -> Body:
        import av

        file, photo = io.BytesIO(), Image.open(PHOTO).resize((1280, 720))
        with av.open(file, "w", "mp4") as out:
            stream = out.add_stream("mpeg4", 1, width=photo.width, height=photo.height)
            turned = (av.VideoFrame.from_image(photo.rotate(seed + i / 9)) for i in range(frames))
            for frame in *turned, None:
                out.mux(stream.encode(frame))
        part = {"type": "video_url", "video_url": {"url": data_url("video/mp4", file.getvalue())}}
        rules = {"max_tokens": ANSWER, "ignore_eos": True, "temperature": 0}
        return asking(part, {"type": "text", "text": QUESTION}) | rules

    tokens = 60 + 75 * frames
    return Input(CHAT, body, frames * SMOL_TILE_FLOPS + SMOL.flops(tokens), tokens, ANSWER - 1)


def texts(count: int, words: int, is_ranked: bool) -> Input:
    def body(seed: int) -> Body:
        own = [*map(" ".join, np.random.default_rng(seed).choice(WORDS, (count, words)))]
        return {"query": "cat", "documents": own} if is_ranked else {"input": own}

    flops = count * MINILM.flops(words + 2 + 2 * is_ranked)
    return Input("/rerank" if is_ranked else "/v1/embeddings", body, flops)


def passages(is_ranked: bool) -> dict[str, Input]:
    return {"a query": texts(1, 12, is_ranked), "16 passages": texts(16, 120, is_ranked)}


LONG = {"hf_overrides": {"max_position_embeddings": 16_384}}
ROUNDED = {"quantization": "w4a16", "quantize_activations": True}
FEATURES = {
    "bf16": Feature(completions()),
    **{
        name: Feature(completions(), {"quantization": name}, has_int8=name == "w8a8")
        for name in ("w8a8", "w8a16", "w4a16", "bitsandbytes", "fp8")
    },
    "w4a16-rounded": Feature(completions(), ROUNDED, has_int8=True),
    "sampling": Feature(completions(temperature=0.8, top_p=0.9, repetition_penalty=1.1)),
    "logprobs": Feature(completions(logprobs=5)),
    "schema": Feature(completions(structured_outputs={"json": NUMBERS}, ignore_eos=False)),
    "adapter": Feature(completions(model="adapter"), {"enable_lora": True}),
    "kv8": Feature(completions(), {"kv_cache_dtype": "int8"}),
    "long": Feature(
        {"16,000 tokens": completion(CONTEXT), "the same, cached": completion(16, CONTEXT)}, LONG
    ),
    "video": Feature({"2 frames": video(2), "8 frames": video(8)}, model=VIDEO_VLM),
    "embeddings": Feature(passages(is_ranked=False), model=EMBEDDER),
    "reranking": Feature(passages(is_ranked=True), model=RERANKER),
}

parser = new_parser(__doc__, rounds=2)
parser.add_argument("features", nargs="*", default=[*FEATURES, "start"], help="default: all")
parser.add_argument("--seconds", type=float, default=2, help="skip batches with a longer limit")


def limit_of(own: Input, count: int, feature: Feature, size: int, peak: HardwareLimits) -> float:
    """`size` is the bytes of the weights that a step reads."""
    spared = SMOL.weights * feature.has_int8  # For each token.
    cache = SMOL.kv_bytes(own.context, own.steps) / (1 + ("kv_cache_dtype" in feature.options))
    each = SMOL.flops(own.context + 1) - SMOL.flops(own.context) + 2 * SMOL.vocabulary * SMOL.width
    first = count * (own.flops - own.context * spared) / peak.flops
    step = max((size + count * cache) / peak.bandwidth, count * (each - spared) / peak.flops)
    return max(first, size / peak.bandwidth) + own.steps * step


def in_python(llm: LLM, adapter: LoRARequest, route: str, bodies: Sequence[Body]) -> float:
    start = time.perf_counter()
    if route == "/v1/embeddings":
        llm.embed([text for body in bodies for text in body["input"]], use_tqdm=False)
    elif route == "/rerank":
        llm.score("cat", [text for body in bodies for text in body["documents"]], use_tqdm=False)
    else:
        key, call = ("messages", llm.chat) if route == CHAT else ("prompt", llm.generate)
        fields = {name: value for name, value in bodies[0].items() if name not in (key, "model")}
        if rules := fields.get("structured_outputs"):
            fields["structured_outputs"] = StructuredOutputsParams(**rules)
        more = {"lora_request": adapter if "model" in bodies[0] else None, "use_tqdm": False}
        call([body[key] for body in bodies], SamplingParams(**fields), **more)
    return time.perf_counter() - start


def over_http(server: Server, route: str, bodies: Sequence[Body]) -> float:
    with ThreadPoolExecutor(len(bodies)) as clients:
        return timed(lambda: [*clients.map(partial(server.read, route), bodies)])[0]


def as_job(model: str, options: Body, route: str, bodies: Sequence[Body]) -> float:
    """A job reads its first line, loads its model, and then reads on."""
    read_at = []

    def lines() -> Iterator[Body]:
        for n, body in enumerate(bodies):
            read_at.append(time.perf_counter())
            yield {
                "custom_id": f"{n}",
                "method": "POST",
                "url": route,
                "body": body | {"model": model},
            }

    for answer in run_batch(model, lines(), **options):
        assert answer["response"]["status_code"] == 200, answer
        end = time.perf_counter()
    return end - read_at[1]


def flags_of(options: Body) -> Iterator[str]:
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        yield (
            flag
            if value is True
            else f"{flag}={value if isinstance(value, str) else json.dumps(value)}"
        )


def rows_of(name: str, rounds: int, most: float, folder: Path) -> Iterator[list[str]]:
    feature, seeds, adapter = FEATURES[name], itertools.count(1), save_adapter(folder / name, 0)
    options, model = PLAIN | feature.options, feature.model
    llm, flags = LLM(model, **options), [NO_ACCESS_LOG, *flags_of(options)]
    if "enable_lora" in options:
        model = adapter.lora_path
        flags.append(f"--lora-modules=adapter={model}")
    size = STEP_BYTES.get(model) or engine_of(llm).executor.call_all(Worker.weight_bytes)[0]
    peak = measure_limits(system.kernel_threads())  # The bandwidth changes by the minute.

    def cell(way: Callable[..., float], own: Input, count: int) -> str:
        limit = limit_of(own, count, feature, size, peak)
        if limit > most and count > 1:
            return ""
        # The best try is a warm one, except for a request so long that this does not matter.
        tries = range(1 if limit > most else rounds + (count == 1))
        batches = [[own.body(next(seeds)) for _ in range(count)] for _ in tries]
        return f"{limit / min(way(own.route, bodies) for bodies in batches):.0%}"

    with foveal_server(feature.model, *flags) as server:
        ways = partial(in_python, llm, adapter), partial(over_http, server)
        for label, own in feature.inputs.items():
            cells = [cell(way, own, count) for way in ways for count in AT_ONCE]
            job = "" if own.is_cached else cell(partial(as_job, model, options), own, AT_ONCE[-1])
            yield [name, label, *cells, job]


def start_row(rounds: int) -> list[str]:
    """The limit is the start of a Python that only imports the libraries."""

    def seconds(code: str) -> float:
        command = [sys.executable, "-c", code]
        return min(timed(subprocess.run, command, check=True)[0] for _ in range(rounds))

    limit, python = seconds(f"import {LIBRARIES}"), seconds(f"import foveal; foveal.LLM({LM!r})")
    job = seconds(f"import foveal; [*foveal.run_batch({LM!r}, [{{'prompt': 'Hi'}}], max_tokens=1)]")
    with foveal_server(LM) as server:
        shares = [f"{limit / each:.0%}" for each in (python, server.ready, job)]
    return ["start", "", shares[0], "", "", "", shares[1], "", "", "", shares[2]]


def main(features: list[str], rounds: int, seconds: float) -> None:
    ways = [f"{way}, {count}" for way in ("Python", "HTTP") for count in AT_ONCE]
    print(heading("Feature", "Input", *ways, "Job"))
    with tempfile.TemporaryDirectory() as folder:
        for name in features:
            is_start = name == "start"
            for cells in (
                [start_row(rounds)] if is_start else rows_of(name, rounds, seconds, Path(folder))
            ):
                print(row(*cells))
