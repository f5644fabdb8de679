"""Takes measurements fairly, and writes them as Markdown."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, TypeVar

from foveal import RequestOutput

S, T = TypeVar("S"), TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_turns(run: Callable[[S, int], T], sides: Sequence[S], rounds: int) -> list[list[T]]:
    """[side, round]. The turns go back and forth, so that a drift in speed favours no side."""
    results: list[list[T]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in [*zip(sides, results, strict=True)][:: -1 if number % 2 else 1]:
            own.append(run(side, number))
    return results


def timed(work: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = work(*arguments, **keywords)
    return time.perf_counter() - start, result


def per_token(output: RequestOutput) -> float:
    """The seconds from one token to the next."""
    seconds = output.metrics.last_token_ts - output.metrics.first_token_ts
    return seconds / (len(output.outputs[0].token_ids) - 1)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def heading(*cells: object) -> str:
    return f"{row(*cells)}\n{'|---' * len(cells)}|"
