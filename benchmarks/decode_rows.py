"""The time of SmolLM2-1.7B's decode step by its number of rows, in each weight format."""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common.workloads import token_request
from foveal import LLM, SamplingParams
from foveal.bench.limits import measure_limits
from foveal.utils import host
from foveal.worker.worker import Worker

MODEL, FLOPS_PER_ROW = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 2 * 1.711e9
ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
STEPS = 12
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "w4a16-rounded": {"quantization": "w4a16", "quantize_activations": True},
    **{name: {"quantization": name} for name in ("w4a16", "bitsandbytes", "fp8", "w8a8")},
}


def step_seconds(llm: LLM, rows: int) -> float:
    """The time counts from the last first token, after which every step has all the rows."""
    prompts = [token_request(seed, 4).prompt for seed in range(rows)]
    params = SamplingParams(seed=0, max_tokens=STEPS + 1, ignore_eos=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    last = max((output.metrics for output in outputs), key=lambda times: times.first_token_ts)
    return (last.last_token_ts - last.first_token_ts) / STEPS


def report(name: str, llm: LLM, rounds: int, rounds_inputs: bool) -> None:
    """The limit is the slower of reading the weights and multiplying, at the machine's peaks."""
    [size] = llm._client.engines[0].executor.call_all(Worker.weight_bytes)
    times = [[step_seconds(llm, rows) for rows in ROWS] for _ in range(rounds + 1)][1:]
    flops, bandwidth = measure_limits(host.kernel_threads())
    cells = []
    for rows, column in zip(ROWS, zip(*times, strict=True), strict=True):
        limit = max(size / bandwidth, rows * FLOPS_PER_ROW / (flops * (1 + rounds_inputs)))
        cells.append(f"{median(column) * 1e3:.0f} ({limit / median(column):.0%})")
    print(f"| {name} | {' | '.join(cells)} | {bandwidth / 1e9:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help="names, or the model's GGUFs")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"| ms (share of the limit) | {' | '.join(map(str, ROWS))} | GB/s |")
    print("|---" * (len(ROWS) + 2) + "|")
    for name in given.formats:
        is_file = name not in FORMATS
        llm = LLM(
            name if is_file else MODEL,
            max_model_len=64,
            screened_head=False,
            **FORMATS.get(name, {}),
        )
        report(Path(name).stem, llm, given.rounds, is_file or name in ("w4a16-rounded", "w8a8"))
        del llm


if __name__ == "__main__":
    main()
