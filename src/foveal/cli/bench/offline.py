"""`foveal bench latency`, `throughput` and `limits`, which run in this process."""

import argparse
import itertools
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from tqdm import trange

from foveal.backends.native import chosen_isa
from foveal.bench.datasets import Words, open_dataset
from foveal.bench.limits import measure_limits
from foveal.bench.options import Hardware, Latency, Offline, Prompts
from foveal.bench.report import ResultFile
from foveal.errors import InputError
from foveal.flags import engine_options, options_from
from foveal.llm import LLM
from foveal.outputs import RequestOutput
from foveal.sampling_params import SamplingParams
from foveal.utils import checks

PERCENTILES = (10, 25, 50, 75, 90, 99)


def latency(arguments: argparse.Namespace) -> None:
    """A latency is the whole batch's, from its submission to its last token."""
    flags = options_from(arguments, Latency)
    params = replace(_params(flags), max_tokens=flags.output_len)
    file = ResultFile(flags.output_json)
    llm, seed = _load(arguments)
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
    times = [run() for _ in trange(flags.num_iters, desc="Iterations")]
    mean, spread = float(np.mean(times)), float(np.std(times))
    ranks = {str(rank): float(np.percentile(times, rank)) for rank in PERCENTILES}
    print(f"Avg latency: {mean} seconds")
    print(f"Std latency: {spread} seconds")
    for rank, seconds in ranks.items():
        print(f"{rank}% percentile latency: {seconds} seconds")
    file.save(
        {"avg_latency": mean, "std_latency": spread, "latencies": times, "percentiles": ranks}
    )


def throughput(arguments: argparse.Namespace) -> None:
    """All samples are submitted at once. Tokenizing them and decoding their images is timed."""
    flags, prompts = options_from(arguments, Offline), options_from(arguments, Prompts)
    dataset = open_dataset(prompts, vars(arguments))
    # In vLLM's benchmark, this flag chooses between completions and chats.
    backend = getattr(arguments, "backend", None)
    chat = dataset.has_media or backend == "vllm-chat"
    if backend in ("vllm", "vllm-chat"):
        del arguments.backend
    params, file = _params(flags), ResultFile(flags.output_json)
    llm, seed = _load(arguments)
    endless = dataset.samples(llm.get_tokenizer(), chat, seed)
    samples = [*itertools.islice(endless, prompts.num_prompts)]
    each = [replace(params, max_tokens=sample.output_tokens) for sample in samples]
    inputs: list[Any] = [sample.messages() if chat else sample.prompt for sample in samples]
    start = time.perf_counter()
    outputs = llm.chat(inputs, each) if chat else llm.generate(inputs, each)
    elapsed = time.perf_counter() - start
    if cut := _cut_short(outputs, each):
        print(f"foveal: {cut}; only the tokens that were made are counted", file=sys.stderr)
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    output_tokens = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    result = {
        "elapsed_time": elapsed,
        "num_requests": len(outputs),
        "total_num_tokens": prompt_tokens + output_tokens,
        "total_prompt_tokens": prompt_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(outputs) / elapsed,
        "tokens_per_second": (prompt_tokens + output_tokens) / elapsed,
        "output_tokens_per_second": output_tokens / elapsed,
    }
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, "
        f"{result['tokens_per_second']:.2f} total tokens/s, "
        f"{result['output_tokens_per_second']:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {prompt_tokens}\n"
        f"Total num output tokens:  {output_tokens}"
    )
    file.save(result)


def limits(arguments: argparse.Namespace) -> None:
    flags = options_from(arguments, Hardware)
    file = ResultFile(flags.output_json)
    found = measure_limits(flags.num_threads)
    print(
        f"Instruction set: {chosen_isa()}\n"
        f"Threads: {flags.num_threads}\n"
        f"Multiplication (GFLOP/s): {found.flops / 1e9:.1f}\n"
        f"Read bandwidth (GB/s): {found.bandwidth / 1e9:.1f}"
    )
    file.save({"isa": chosen_isa(), "num_threads": flags.num_threads, **found._asdict()})


def _cut_short(outputs: Sequence[RequestOutput], params: Sequence[SamplingParams]) -> str | None:
    for output, asked in zip(outputs, params, strict=True):
        if (made := len(output.outputs[0].token_ids)) != asked.max_tokens:
            return f"an answer ended after {made} of its {asked.max_tokens} tokens"
    return None


def _params(flags: Offline) -> SamplingParams:
    return SamplingParams(n=flags.n, ignore_eos=True, detokenize=not flags.disable_detokenize)


def _load(arguments: argparse.Namespace) -> tuple[LLM, int]:
    """The engine, and the seed of the prompts."""
    options = engine_options(arguments)
    seed = checks.integer("--seed", options.seed, low=0)
    return LLM(**asdict(options)), seed
