"""What each way of doing less work gains on SmolLM2, per token. It fails if an answer changes."""

import argparse
from statistics import median
from typing import Any

from benchmarks.common.workloads import LM, token_request
from foveal import LLM, InputError, SamplingParams

CODE = '''def read_scores(path):
    """Reads a file of names and scores, and returns the mean score of each name."""
    totals, counts = {}, {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            name, _, score = line.strip().partition(",")
            if not score:
                raise ValueError(f"line {number} of {path} has no score")
            totals[name] = totals.get(name, 0) + float(score)
            counts[name] = counts.get(name, 0) + 1
    return {name: totals[name] / counts[name] for name in totals}
'''
COPY = f"{CODE}\n\n# The same function, with read_scores renamed to load_scores:\n\n"
TOKENS = 96
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 7,
    "prompt_lookup_min": 3,
    "prompt_lookup_max": 5,
}
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
# So hot that no three tokens come twice.
ERRATIC = SamplingParams(temperature=2, seed=0, max_tokens=TOKENS, ignore_eos=True)
CHAT = token_request(0, 510).prompt

# The options before and after, the prompt, and the parameters.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any], Any, SamplingParams]] = {
    "The screened head, on chat": ({"screened_head": False}, {}, CHAT, GREEDY),
    "Draft tokens, renaming a function": ({}, {"speculative_config": NGRAM}, COPY, GREEDY),
    "Draft tokens, when nothing matches": ({}, {"speculative_config": NGRAM}, CHAT, ERRATIC),
}


def per_token(llm: LLM, prompt: Any, params: SamplingParams) -> tuple[float, list[int]]:
    [output] = llm.generate([prompt], params, use_tqdm=False)
    seconds = output.metrics.last_token_ts - output.metrics.first_token_ts
    return seconds / (TOKENS - 1), list(output.outputs[0].token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    rounds = parser.parse_args().rounds
    print("| | Without | With | Faster by, in the median pair |\n|---|---|---|---|")
    for name, (before, after, prompt, params) in CASES.items():
        try:
            models = [LLM(LM, device="cpu", **options) for options in (before, after)]
        except InputError as error:
            print(f"| {name} | | | {error} |")
            continue
        pairs = [[per_token(llm, prompt, params) for llm in models] for _ in range(rounds)]
        if any(old[1] != new[1] for old, new in pairs):
            raise SystemExit(f"{name}: the answer has changed")
        slow, fast = (median(pair[side][0] for pair in pairs) * 1000 for side in (0, 1))
        gain = median(old[0] / new[0] for old, new in pairs)
        print(f"| {name} | {slow:.1f} ms | {fast:.1f} ms | {gain:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
