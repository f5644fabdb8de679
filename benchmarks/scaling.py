"""Whether time grows faster than the work, at ten times the usual load. Reports in Markdown."""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common.engines import foveal_engine
from benchmarks.common.processes import in_new_process
from benchmarks.common.rounds import send
from benchmarks.common.servers import ServerProcess, started
from benchmarks.common.workloads import (
    LM,
    WORKLOADS,
    Request,
    photo_request,
    text_workload,
    token_request,
)
from foveal.hub import download as hub
from foveal.utils import checks, host

GROWTH = 10
TIMEOUT_SECONDS = 600
BATCH = WORKLOADS["batch"]
QUEUED_OUTPUT_TOKENS = 32

# A LLaVA so small that the engine's own overheads show.
DECODER = {
    "vocab_size": 49_152,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 32_768,
}
TOWER = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "image_size": 224,
    "patch_size": 14,
}


class Load(NamedTuple):
    requests: list[Request]  # All are sent at once.
    output_tokens: int = 1


class Axis(NamedTuple):
    label: str
    usual: int
    make_load: Callable[[int, Iterator[int]], Load]  # From a size and a supply of seeds.
    work: Callable[[int, int], float]  # In FLOP, from a size and the tokens of a prompt.


def _long_prompt(tokens: int, seeds: Iterator[int]) -> Load:
    return Load([token_request(next(seeds), tokens)])


def _many_images(images: int, seeds: Iterator[int]) -> Load:
    return Load([photo_request(next(seeds), photos=images)])


def _long_queue(requests: int, seeds: Iterator[int]) -> Load:
    return Load([BATCH.make_request(next(seeds)) for _ in range(requests)], QUEUED_OUTPUT_TOKENS)


def _prompt_flops(_: int, tokens: int) -> float:
    return text_workload(tokens, 1).first_token_flops


def _images_flops(images: int, tokens: int) -> float:
    width, inner, patch = TOWER["hidden_size"], TOWER["intermediate_size"], TOWER["patch_size"]
    patches, out = (TOWER["image_size"] // patch) ** 2, DECODER["hidden_size"]
    block = 2 * width * (4 * width + 2 * inner) + 4 * width * patches
    ends = 2 * (3 * patch**2 * width + width * out + out * out)
    layers = TOWER["num_hidden_layers"] - 1  # LLaVA reads the last but one.
    return images * patches * (layers * block + ends) + _decoder_flops(tokens)


def _queue_flops(requests: int, tokens: int) -> float:
    head = 2 * DECODER["vocab_size"] * DECODER["hidden_size"]
    each = _decoder_flops(tokens + QUEUED_OUTPUT_TOKENS - 1) + QUEUED_OUTPUT_TOKENS * head
    return requests * each


def _decoder_flops(tokens: int) -> float:
    width, inner = DECODER["hidden_size"], DECODER["intermediate_size"]
    return 2 * DECODER["num_hidden_layers"] * width * tokens * (4 * width + 3 * inner + tokens)


PROMPT = Axis("Prompt tokens", WORKLOADS["chat"].prompt_tokens, _long_prompt, _prompt_flops)
IMAGES = Axis("Images a request", 3, _many_images, _images_flops)
QUEUE = Axis("Queued requests", BATCH.requests, _long_queue, _queue_flops)


def measure(server: ServerProcess, axis: Axis, rounds: int, seeds: Iterator[int]) -> str:
    """The two sizes take turns. Returns the table's row."""

    def run(size: int) -> tuple[float, float]:
        requests, tokens = axis.make_load(size, seeds)
        replies, seconds = send(server, requests, tokens, len(requests), TIMEOUT_SECONDS)
        if any(reply.output_tokens != tokens for reply in replies):
            raise RuntimeError(f"an answer did not have {tokens} tokens")
        return seconds, axis.work(size, replies[0].input_tokens)

    run(axis.usual)  # Warms up.
    sizes = axis.usual, GROWTH * axis.usual
    trials = [[run(size) for size in sizes] for _ in range(rounds)]
    (time, work), (more_time, more_work) = (
        map(median, zip(*column, strict=True)) for column in zip(*trials, strict=True)
    )
    return (
        f"| {axis.label} | {sizes[0]:,} to {sizes[1]:,} "
        f"| {work / 1e9:,.0f} to {more_work / 1e9:,.0f} GFLOP | {more_work / work:.1f}x "
        f"| {time:.2f} to {more_time:.2f} s | {more_time / time:.1f}x "
        f"| {more_time / time / (more_work / work):.2f} |"
    )


def _write_checkpoint(folder: Path) -> Path:
    from benchmarks.common.checkpoints import random_models

    folder.mkdir()
    return random_models.save_llava(folder, DECODER, TOWER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="a time is their median")
    rounds = checks.integer("--rounds", parser.parse_args().rounds, low=1)
    engine = foveal_engine(settings=f"--max-num-seqs {BATCH.at_once}")
    start = partial(started, engine, threads=host.kernel_threads(), timeout=TIMEOUT_SECONDS)
    seeds = itertools.count()

    print("| Load | Size | Work | Growth | Time | Growth | Time's growth over the work's |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        small = in_new_process(_write_checkpoint, Path(scratch, "model"))
        for key, model, axes in ("lm", hub.locate(LM), [PROMPT]), ("vlm", small, [IMAGES, QUEUE]):
            with start(key, model, log=Path(scratch, "log")) as (server, _):
                for axis in axes:
                    print(measure(server, axis, rounds, seeds), flush=True)


if __name__ == "__main__":
    main()
