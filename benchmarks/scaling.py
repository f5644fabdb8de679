"""Whether time grows faster than the work, at ten times the usual load."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import workloads
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, in_turns, row
from benchmarks.common.rounds import RoundFailure, send
from benchmarks.common.servers import NO_ACCESS_LOG, NO_DRAFTS, Server, foveal_server
from benchmarks.common.workloads import LM, SMOL, WORKLOADS, Request, Shape, tower_flops
from tests.support.random_models import save_llava

GROWTH = 10
SEEDS = itertools.count()
BATCH = WORKLOADS["batch"]
QUEUED_OUTPUT_TOKENS = 32

# A LLaVA so small that the engine's own overheads show.
DECODER = Shape(4, 256, 1024, 4, 4, 49_152, head_size=64)
TEXT = {"vocab_size": 49_152, "hidden_size": 256, "intermediate_size": 1024}
TEXT |= {"num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 32_768}
TOWER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
TOWER |= {"num_attention_heads": 6, "image_size": 224, "patch_size": 14}
# LLaVA reads the last layer but one.
IMAGE_FLOPS = tower_flops(5, 384, 1536, 256, 3 * 14 * 14 * 384 + 256 * (384 + 256))

parser = new_parser(__doc__, rounds=3)


class Axis(NamedTuple):
    label: str
    usual: int
    requests: Callable[[int], list[Request]]  # From a size. All are sent at once.
    work: Callable[[int, int], float]  # In FLOP, from a size and the tokens of a prompt.
    output_tokens: int = 1


def _answer_flops(prompt: int) -> float:
    head = 2 * DECODER.vocabulary * DECODER.width
    return DECODER.flops(prompt + QUEUED_OUTPUT_TOKENS - 1) + QUEUED_OUTPUT_TOKENS * head


PROMPT = Axis(
    "Prompt tokens",
    WORKLOADS["chat"].prompt_tokens,
    lambda tokens: [workloads.token_request(next(SEEDS), tokens)],
    lambda _, tokens: SMOL.flops(tokens),
)
IMAGES = Axis(
    "Images a request",
    3,
    lambda n: [workloads.photo_request(next(SEEDS), photos=n)],
    lambda images, tokens: images * IMAGE_FLOPS + DECODER.flops(tokens),
)
QUEUE = Axis(
    "Queued requests",
    BATCH.requests,
    lambda requests: [BATCH.make_request(next(SEEDS)) for _ in range(requests)],
    lambda requests, tokens: requests * _answer_flops(tokens),
    QUEUED_OUTPUT_TOKENS,
)


def measure(server: Server, axis: Axis, rounds: int) -> None:
    def run(size: int, _: int) -> tuple[float, float]:
        requests = axis.requests(size)
        replies, seconds = send(server, requests, axis.output_tokens, len(requests))
        if any(reply.output_tokens != axis.output_tokens for reply in replies):
            raise RoundFailure(f"an answer did not have {axis.output_tokens} tokens")
        return seconds, axis.work(size, replies[0].input_tokens) / 1e9

    run(axis.usual, 0)  # Warms up.
    sides = in_turns(run, sizes := (axis.usual, GROWTH * axis.usual), rounds)
    (time, work), (longer, more) = (map(median, zip(*side, strict=True)) for side in sides)
    cells = [axis.label, "{:,} to {:,}".format(*sizes)]
    cells += [f"{work:,.0f} to {more:,.0f} GFLOP", f"{more / work:.1f}x"]
    cells += [f"{time:.2f} to {longer:.2f} s", f"{longer / time:.1f}x"]
    print(row(*cells, f"{longer / time / (more / work):.2f}"))


def main(rounds: int) -> None:
    print(heading("Load", "Size", "Work", "Growth", "Time", "Growth", "Over the work's growth"))
    with tempfile.TemporaryDirectory() as folder:
        small = save_llava(Path(folder), TEXT, TOWER)
        for model, axes in (LM, [PROMPT]), (small, [IMAGES, QUEUE]):
            with foveal_server(
                model, f"--max-num-seqs={BATCH.at_once}", NO_ACCESS_LOG, NO_DRAFTS
            ) as server:
                for axis in axes:
                    measure(server, axis, rounds)
