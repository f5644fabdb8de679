"""Predicts how busy many cores would be, from each task's time on one.

The work is cut up as for that many threads, but one thread runs and times every task. A job then
lasts as long as its tasks would under the pool's own rules, plus a cost for starting it. All else,
Python too, counts as serial. Contention for memory is not modelled, and would bind a decode step.
"""

import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.common.checkpoints import locate
from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, row
from benchmarks.common.workloads import PHOTO, token_request
from foveal import SamplingParams
from foveal.backends.native import _kernels, open_device
from tests.support.engines import add, drain, new_engine

START_SECONDS = 3e-6  # An assumption: some twenty cache lines that pass between cores in turn.
HELPED_QUEUES = 8  # As in csrc/runtime/thread_pool.cpp.
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

parser = new_parser(__doc__, "--checkpoints", rounds=5)
parser.add_argument("--cores", type=count, default=64)


def job_seconds(tasks: Sequence[float], cores: int) -> float:
    if len(tasks) < 2:
        return sum(tasks)
    ends = [-(-len(tasks) * core // cores) for core in range(cores + 1)]
    queues = [deque(tasks[ends[core] : ends[core + 1]]) for core in range(cores)]
    free, last = [(0.0, core) for core in range(cores) if queues[core]], 0.0
    while free:
        last, core = heapq.heappop(free)
        seen = (queues[(core + i) % cores] for i in range(HELPED_QUEUES if core else cores))
        if queue := next(filter(None, seen), None):
            heapq.heappush(free, (last + queue.popleft(), core))
    return last + START_SECONDS


class Timing(NamedTuple):
    serial: float  # The seconds outside of any task.
    jobs: list[list[float]]


def timed(device: _kernels.Device, work: Callable[[], object]) -> Timing:
    device.time_tasks()
    start = time.perf_counter()
    work()
    seconds, jobs = time.perf_counter() - start, device.time_tasks() or []
    return Timing(seconds - sum(map(sum, jobs)), jobs)


def cells(rounds: Sequence[Timing], cores: int) -> list[str]:
    """Each task counts with its median time, since other tenants slow a few in every round."""
    jobs = [np.median(job, axis=0).tolist() for job in zip(*(r.jobs for r in rounds), strict=True)]
    serial, work = median(each.serial for each in rounds), sum(map(sum, jobs))
    parallel = sum(job_seconds(tasks, cores) for tasks in jobs)
    shares = work / (cores * parallel), (work + serial) / (cores * (parallel + serial))
    return [f"{work:.2f}", f"{serial * 1000:.2f}", *(f"{share:.0%}" for share in shares)]


def main(cores: int, rounds: int, checkpoints: Path) -> None:
    # A screened head has other tasks for each token, so its rounds could not be compared.
    options = {"num_threads": cores, "max_model_len": 4096, "screened_head": False}
    engine = new_engine(locate("qwen3-vl-4b", checkpoints), device="cpu", **options)
    device = open_device(cores)  # The engine's own, since a process shares its threads.
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)

    def encode() -> None:
        engine.step()
        while engine.scheduler.images.pending:
            engine.step()

    rows = defaultdict[str, list[Timing]](list)
    for seed in range(rounds):
        add(engine, "text", {"prompt_token_ids": token_request(seed, 512).prompt}, params)
        rows["A prompt of 512 tokens"].append(timed(device, engine.step))
        rows["Four tokens after it"].append(timed(device, lambda: drain(engine)))
        media = {"image": Image.open(PHOTO).rotate(seed).resize((1024, 1024))}
        add(engine, "photo", {"prompt": IMAGE, "multi_modal_data": media}, params)
        rows["The tower, on a megapixel"].append(timed(device, encode))
        engine.abort("photo")
        engine.reset_prefix_cache()  # The next round then finds its blocks' pages committed.
    print(heading("", "Tasks (s)", "Serial (ms)", "Busy within jobs", "Busy in all"))
    for name, timings in rows.items():
        print(row(name, *cells(timings, cores)))
