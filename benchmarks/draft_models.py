"""What SmolLM2-135M gains for SmolLM2-1.7B as its draft model. It fails if an answer changes."""

import argparse
import time
from typing import Any

import numpy as np

from benchmarks.common.workloads import LM
from benchmarks.same_answer import CODE
from foveal import LLM, SamplingParams

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOKENS = 96
QUESTIONS = [
    "Explain how the tides work.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for bread.",
    f"Add type annotations to this function:\n\n{CODE}",
]
# In this order, the first row pays for finding that drafts fail, and the second for their return.
CASES: dict[str, dict[str, Any]] = {
    "Sampled at 2, where drafts fail": {"temperature": 2},
    "Greedy": {"temperature": 0},
    "Sampled at 0.7": {"temperature": 0.7, "top_p": 0.9},
}


def timed(llm: LLM, question: str, params: SamplingParams) -> tuple[float, list[int]]:
    llm.reset_prefix_cache()
    start = time.monotonic()
    [output] = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    return time.monotonic() - start, [*output.outputs[0].token_ids]


def draft_counts(llm: LLM) -> np.ndarray:
    """The draft tokens so far that were accepted, and those that were proposed."""
    values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return np.array([values[f"vllm:spec_decode_num_{k}_tokens"] for k in ("accepted", "draft")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", type=int, default=3)
    config = {"model": LM, "num_speculative_tokens": parser.parse_args().drafts}
    models = [
        LLM(TARGET, device="cpu", speculative_config=each, disable_log_stats=False)
        for each in (None, config)
    ]
    for llm in models:
        timed(llm, "Hello", SamplingParams(max_tokens=1))
    print("| | Drafts accepted | Without (s) | With (s) | Faster by (range) |\n" + "|---" * 5 + "|")
    for name, fields in CASES.items():
        params = SamplingParams(seed=0, max_tokens=TOKENS, ignore_eos=True, **fields)
        before = draft_counts(models[1])
        pairs = [[timed(llm, question, params) for llm in models] for question in QUESTIONS]
        if any(old[1] != new[1] for old, new in pairs):
            raise SystemExit(f"{name}: the answer has changed")
        slow, fast = (sum(pair[side][0] for pair in pairs) for side in (0, 1))
        gains = [old[0] / new[0] for old, new in pairs]
        gain = f"{slow / fast:.2f}x ({min(gains):.2f} to {max(gains):.2f})"
        counts = "{:.0f} of {:.0f}".format(*draft_counts(models[1]) - before)
        print(f"| {name} | {counts} | {slow:.1f} | {fast:.1f} | {gain} |", flush=True)


if __name__ == "__main__":
    main()
