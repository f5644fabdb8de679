"""A long prompt's first token after a restart, with its prefix on disk.

Each column has a process of its own. The last is a short answer's pace while the files are written.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_new_process, per_token, row, spread, timed
from benchmarks.common.workloads import LARGER_LM, LM, token_request
from foveal import LLM, FovealError, SamplingParams

FIRST = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
SHORT = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)

parser = new_parser(__doc__, rounds=3)
parser.add_argument("--models", nargs="+", default=(LM, LARGER_LM))
parser.add_argument("--tokens", type=count, default=8000, help="default: %(default)s")


def main(models: list[str], tokens: int, rounds: int) -> None:
    sides = "Computed (s)", "From the page cache (s)", "From the disk (s)"
    print(heading("Model", *sides, "Files (MB)", "Time a token while writing, against before"))
    for model in models:
        columns = zip(*(restarts(model, tokens) for _ in range(rounds)), strict=True)
        print(row(model, *map(spread, columns)))


def restarts(model: str, tokens: int) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as folder:
        computed, slowdown, expected = in_new_process(first_token, model, folder, tokens)
        files = [*Path(folder).glob("*/*")]
        warm, _, from_memory = in_new_process(first_token, model, folder, tokens)
        for path in files:
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cold, _, from_disk = in_new_process(first_token, model, folder, tokens)
        if not expected == from_memory == from_disk:
            raise FovealError("the answer has changed")
        return computed, warm, cold, sum(path.stat().st_size for path in files) / 1e6, slowdown


def first_token(model: str, folder: str, tokens: int) -> tuple[float, float, object]:
    def pace(seed: int) -> float:
        return per_token(llm.generate([prompt(seed, 8)], SHORT, use_tqdm=False)[0])

    llm = LLM(model, prefix_cache_dir=folder, speculative_config={"method": "none"})
    _, before = pace(1), pace(2)
    seconds, [output] = timed(llm.generate, [prompt(0, tokens)], FIRST, use_tqdm=False)
    return seconds, pace(3) / before, output.outputs


def prompt(seed: int, tokens: int) -> dict[str, object]:
    return {"prompt_token_ids": token_request(seed, tokens).prompt}
