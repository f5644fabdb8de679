"""`bench latency` and `bench throughput`: the engine in this process, with no HTTP."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import trange

from foveal.bench.datasets.sample import Sample
from foveal.bench.datasets.words import Words
from foveal.bench.options import Latency
from foveal.errors import InputError
from foveal.llm import LLM
from foveal.outputs import RequestOutput
from foveal.sampling_params import SamplingParams

PERCENTILES = (10, 25, 50, 75, 90, 99)


def measure_latency(llm: LLM, flags: Latency, params: SamplingParams, seed: int) -> dict[str, Any]:
    """A latency is the whole batch's, from its submission to its last token."""
    words = Words(llm.get_tokenizer(), np.random.default_rng(seed))
    batch = [words.draw(flags.input_len) for _ in range(flags.batch_size)]

    def run() -> float:
        start = time.perf_counter()
        outputs = llm.generate(batch, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        if cut := _cut_short(outputs, [params] * len(batch)):
            raise InputError(f"{cut}; --input-len plus --output-len must fit in max_model_len")
        return elapsed

    for _ in trange(flags.num_iters_warmup, desc="Warm-ups", disable=not flags.num_iters_warmup):
        run()
    latencies = [run() for _ in trange(flags.num_iters, desc="Iterations")]
    return {
        "avg_latency": float(np.mean(latencies)),
        "std_latency": float(np.std(latencies)),
        "latencies": latencies,
        "percentiles": {str(rank): float(np.percentile(latencies, rank)) for rank in PERCENTILES},
    }


def measure_throughput(
    llm: LLM, samples: Sequence[Sample], params: SamplingParams, chat: bool
) -> dict[str, Any]:
    """All samples are submitted at once. Tokenizing them and decoding their images is timed."""
    each = [replace(params, max_tokens=sample.output_tokens) for sample in samples]
    inputs: list[Any] = [sample.messages() if chat else sample.prompt for sample in samples]
    start = time.perf_counter()
    outputs = llm.chat(inputs, each) if chat else llm.generate(inputs, each)
    elapsed = time.perf_counter() - start
    if cut := _cut_short(outputs, each):
        print(f"foveal: {cut}; only the tokens that were made are counted", file=sys.stderr)
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    output_tokens = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    return {
        "elapsed_time": elapsed,
        "num_requests": len(outputs),
        "total_num_tokens": prompt_tokens + output_tokens,
        "total_prompt_tokens": prompt_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(outputs) / elapsed,
        "tokens_per_second": (prompt_tokens + output_tokens) / elapsed,
        "output_tokens_per_second": output_tokens / elapsed,
    }


def _cut_short(outputs: Sequence[RequestOutput], params: Sequence[SamplingParams]) -> str | None:
    for output, asked in zip(outputs, params, strict=True):
        if (made := len(output.outputs[0].token_ids)) != asked.max_tokens:
            return f"an answer ended after {made} of its {asked.max_tokens} tokens"
    return None
