"""One server with several models: the wait for a load, constant unloading, and shared cores.

start: a request for an unloaded model, against `LLM` with the same request once Foveal is imported.
churn: clients on four models, under a limit that holds two. Nothing may fail, change or leak.
share: each of two busy models' throughput, as a share of what it has alone.
"""

import itertools
import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_new_process, in_turns, row, spread, timed
from benchmarks.common.servers import NO_DRAFTS, SERVE, Server, peak_resident, started
from benchmarks.common.workloads import (
    CHAT,
    COMPLETIONS,
    DOCLING,
    LARGER_LM,
    LM,
    PHOTO,
    VLM,
    asking,
    image_part,
    token_request,
)
from foveal import LLM, FovealError, SamplingParams

FOUR = (LM, VLM, DOCLING, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
# These bring the four models' plans close enough together that no three fit where any two do.
SMALL_PLANS = ("--max-model-len=1024", "--mm-processor-cache-gb=0.01", "--no-enable-prefix-caching")
QUESTION = {"type": "text", "text": "Say hello."}
MB = 10**6
MAX_LEFT = 50 * MB  # Of resident memory, once every model is unloaded.
# Each side's model, clients, prompt tokens and answer tokens.
PAIRS = {
    "one answer each": ((LM, 1, 16, 64), (VLM, 1, 16, 64)),
    "eight answers each": ((LM, 8, 16, 64), (VLM, 8, 16, 64)),
    "prompts each": ((LM, 2, 256, 1), (VLM, 2, 256, 1)),
    "a small model's answer, a large one's prompts": ((LM, 1, 16, 64), (LARGER_LM, 2, 32, 1)),
}

parser = new_parser(__doc__, rounds=3)
parser.add_argument("part", choices=("start", "churn", "share"))
parser.add_argument("--models", nargs="+", default=FOUR, help="for start and churn")
parser.add_argument("--loads", type=count, default=200, help="for churn (default: %(default)s)")
parser.add_argument("--limit", type=count, default=1650, help="churn's MB (default: %(default)s)")
parser.add_argument("--seconds", type=float, default=3, help="share's turn (default: %(default)s)")


def main(part: str, models: list[str], rounds: int, loads: int, limit: int, seconds: float) -> None:
    if part == "start":
        start(models, rounds)
    elif part == "share":
        share(rounds, seconds)
    elif faults := churn(models, loads, limit * MB):
        raise FovealError("; ".join(faults))


def serving(models: Sequence[str], *flags: str) -> AbstractContextManager[Server]:
    return started([*SERVE, *models, "--device=cpu", "--keep-alive=1h", *flags])


def by_model(server: Server, name: str) -> dict[str, float]:
    families = text_string_to_metric_families(server.read("/metrics").decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {sample.labels["model_name"]: sample.value for sample in samples}


def start(models: Sequence[str], rounds: int) -> None:
    def alone(model: str) -> float:
        return in_new_process(_load_and_answer, model)

    def on_demand(model: str) -> float:
        with serving([], "--stored-models", "--allowed-local-model-path=.") as server:
            body = asking(QUESTION) | {"model": model, "max_tokens": 1}
            return timed(server.read, CHAT, body)[0]

    def as_server(model: str) -> float:
        with started([*SERVE, model, "--device=cpu"]) as server:
            return server.ready + timed(server.read, CHAT, asking(QUESTION) | {"max_tokens": 1})[0]

    print(heading("Model", "On demand (s)", "LLM (s)", "Its own server (s)"))
    for model in models:
        sides = on_demand, alone, as_server
        print(row(model, *map(spread, in_turns(lambda side, _: side(model), sides, rounds))))  # noqa: B023


def _load_and_answer(model: str) -> float:
    messages, params = asking(QUESTION)["messages"], SamplingParams(max_tokens=1)
    return timed(lambda: LLM(model, device="cpu").chat(messages, params, use_tqdm=False))[0]


def churn(models: Sequence[str], loads: int, limit: int) -> list[str]:
    """Returns the faults. The right answers are those of a server that has only that model."""
    expected = {}
    for model in models:
        with started([*SERVE, model, "--device=cpu", *SMALL_PLANS]) as server:
            [card] = json.loads(server.read("/v1/models"))["data"]
            bodies = _bodies(model, "image" in card["input_modalities"])
            expected[model] = [(body, _answer(server, body)) for body in bodies]

    with (
        ThreadPoolExecutor(len(models)) as pool,  # On an interrupt, the server's end stops these.
        serving(models, f"--max-memory-bytes={limit}", *SMALL_PLANS) as server,
    ):
        process = psutil.Process(server.process.pid)
        idle = process.memory_info().rss

        def client(model: str) -> list[bool]:
            are_right = []
            for body, right in itertools.cycle(expected[model]):
                if sum(by_model(server, "foveal:model_loads_total").values()) >= loads:
                    break
                are_right.append(_answer(server, body) == right)
            return are_right

        # A failed request raises here.
        seconds, results = timed(lambda: [*itertools.chain(*pool.map(client, models))])
        for model in models:
            server.read("/api/generate", {"model": model, "keep_alive": 0})
        left, peak = process.memory_info().rss - idle, peak_resident(process.pid)
        events = re.findall(r" INFO (loaded|unloaded) ", server.log.read_text())
    most = max(itertools.accumulate(1 if event == "loaded" else -1 for event in events))
    print(heading("Loads", "Most at once", "Answers", "Seconds", "Idle", "Peak", "After (MB)"))
    sizes = (round(size / MB) for size in (idle, peak, idle + left))
    print(row(events.count("loaded"), most, len(results), round(seconds), *sizes))
    faults = {
        f"{results.count(False)} answers have changed": not all(results),
        f"the limit held {most} models at once": most != 2,
        "the peak is over the limit": peak > limit,
        f"{left / MB:.0f} MB were not given back": left > MAX_LEFT,
    }
    return [fault for fault, is_found in faults.items() if is_found]


def _bodies(model: str, has_images: bool) -> list[dict[str, Any]]:
    fields = {"model": model, "max_tokens": 4, "logprobs": True}
    sampled = asking(QUESTION) | fields | {"temperature": 1, "seed": 1}
    (photo := image_part(PHOTO.read_bytes()))["image_url"]["detail"] = "low"
    schema = {"response_format": {"type": "json_object"}}
    further = [sampled | asking(photo, QUESTION)] * has_images
    return [sampled | {"temperature": 0}, sampled, sampled | schema, *further]


def _answer(server: Server, body: dict[str, Any]) -> object:
    return json.loads(server.read(CHAT, body))["choices"]


def share(rounds: int, seconds: float) -> None:
    print(heading("Work", "First", "Second", "Both"))
    with serving([LM, VLM, LARGER_LM], NO_DRAFTS, "--no-enable-prefix-caching") as server:

        def rates(sides: Sequence[tuple[str, int, int, int]], _: int) -> list[float]:
            with _busy(server, sides):
                begun, before = time.monotonic(), _tokens(server)
                time.sleep(seconds)
                taken, after = time.monotonic() - begun, _tokens(server)
            return [(after[model] - before[model]) / taken for model, *_ in sides]

        for name, pair in PAIRS.items():
            first, second, both = in_turns(rates, [pair[:1], pair[1:], pair], rounds)
            shares = [
                (a / own_a, b / own_b, a / own_a + b / own_b)
                for [own_a], [own_b], (a, b) in zip(first, second, both, strict=True)
            ]
            print(row(name, *(spread(column, ".0%") for column in zip(*shares, strict=True))))


def _tokens(server: Server) -> dict[str, float]:
    return by_model(server, "vllm:iteration_tokens_total_sum")


@contextmanager
def _busy(server: Server, sides: Sequence[tuple[str, int, int, int]]) -> Iterator[None]:
    """Clients that ask again as soon as they are answered. Each has been answered once."""
    clients = [side for side in sides for _ in range(side[1])]
    is_over, warm = threading.Event(), threading.Barrier(len(clients) + 1, timeout=server.timeout)

    def client(model: str, _: int, prompt: int, answer: int) -> None:
        body = token_request(0, prompt).body(answer) | {"model": model, "stream": False}
        del body["stream_options"]
        server.read(COMPLETIONS, body | {"max_tokens": 1})
        warm.wait()
        while not is_over.is_set():
            server.read(COMPLETIONS, body)

    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client, *side) for side in clients]
        try:
            warm.wait()
            yield
        finally:
            is_over.set()
        for each in running:
            each.result()
