"""The time of SmolLM2-1.7B's decode step by its number of rows, in each weight format.

The limit is the slower of reading the weights and multiplying, at the machine's peaks.
"""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, in_turns, per_token, row
from benchmarks.common.workloads import LARGER_LM, token_request
from foveal import LLM, SamplingParams
from foveal.bench.limits import measure_limits
from foveal.utils import system
from foveal.worker.worker import Worker
from tests.support.engines import engine_of

FLOPS_PER_ROW = 2 * 1.711e9
ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
STEPS = 12
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "w4a16-rounded": {"quantization": "w4a16", "quantize_activations": True},
    **{name: {"quantization": name} for name in ("w4a16", "bitsandbytes", "fp8", "w8a8")},
}

parser = new_parser(__doc__, rounds=3)
parser.add_argument("formats", nargs="*", default=FORMATS, help="names, or the model's GGUF files")


def measure(name: str, rounds: int) -> None:
    model, options = (LARGER_LM, FORMATS[name]) if name in FORMATS else (name, {})
    llm = LLM(
        model,
        max_model_len=64,
        screened_head=False,
        speculative_config={"method": "none"},
        **options,
    )
    params = SamplingParams(seed=0, max_tokens=STEPS + 1, ignore_eos=True)

    def step_seconds(rows: int, _: int) -> float:
        """The time counts from the last first token, after which every step has all the rows."""
        prompts = [token_request(seed, 4).prompt for seed in range(rows)]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return per_token(max(outputs, key=lambda output: output.metrics.first_token_ts))

    times = [median(own[1:]) for own in in_turns(step_seconds, ROWS, 1 + rounds)]
    [size] = engine_of(llm).executor.call_all(Worker.weight_bytes)
    flops, bandwidth = measure_limits(system.kernel_threads())
    flops *= 2 if name not in FORMATS or name in ("w4a16-rounded", "w8a8") else 1  # Rounded inputs.
    limits = [max(size / bandwidth, rows * FLOPS_PER_ROW / flops) for rows in ROWS]
    cells = (f"{t * 1e3:.0f} ({limit / t:.0%})" for t, limit in zip(times, limits, strict=True))
    print(row(Path(name).stem, *cells, f"{bandwidth / 1e9:.0f}"))


def main(formats: list[str], rounds: int) -> None:
    print(heading("ms (share of the limit)", *ROWS, "GB/s"))
    for name in formats:
        measure(name, rounds)
