"""`foveal bench latency`, `throughput` and `limits`, which run in this process."""

import argparse
import itertools
from dataclasses import asdict, replace

from foveal.backends.native import chosen_isa
from foveal.bench.datasets import open_dataset
from foveal.bench.limits import measure_limits
from foveal.bench.offline import measure_latency, measure_throughput
from foveal.bench.options import Hardware, Latency, Offline, Prompts
from foveal.bench.result_file import ResultFile
from foveal.flags import engine_options, options_from
from foveal.llm import LLM
from foveal.sampling_params import SamplingParams
from foveal.utils import checks


def latency(arguments: argparse.Namespace) -> None:
    flags = options_from(arguments, Latency)
    params = replace(_params(flags), max_tokens=flags.output_len)
    file = ResultFile(flags.output_json)
    llm, seed = _load(arguments)
    result = measure_latency(llm, flags, params, seed)
    print(f"Avg latency: {result['avg_latency']} seconds")
    print(f"Std latency: {result['std_latency']} seconds")
    for rank, seconds in result["percentiles"].items():
        print(f"{rank}% percentile latency: {seconds} seconds")
    file.save(result)


def throughput(arguments: argparse.Namespace) -> None:
    flags, prompts = options_from(arguments, Offline), options_from(arguments, Prompts)
    dataset = open_dataset(prompts, vars(arguments))
    # In vLLM's benchmark, this flag chooses between completions and chats.
    backend = getattr(arguments, "backend", None)
    chat = dataset.has_media or backend == "vllm-chat"
    if backend in ("vllm", "vllm-chat"):
        del arguments.backend
    params, file = _params(flags), ResultFile(flags.output_json)
    llm, seed = _load(arguments)
    samples = dataset.samples(llm.get_tokenizer(), chat, seed)
    result = measure_throughput(
        llm, [*itertools.islice(samples, prompts.num_prompts)], params, chat
    )
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, "
        f"{result['tokens_per_second']:.2f} total tokens/s, "
        f"{result['output_tokens_per_second']:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {result['total_prompt_tokens']}\n"
        f"Total num output tokens:  {result['total_output_tokens']}"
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


def _params(flags: Offline) -> SamplingParams:
    return SamplingParams(n=flags.n, ignore_eos=True, detokenize=not flags.disable_detokenize)


def _load(arguments: argparse.Namespace) -> tuple[LLM, int]:
    """The engine, and the seed of the prompts."""
    options = engine_options(arguments)
    seed = checks.integer("--seed", options.seed, low=0)
    return LLM(**asdict(options)), seed
