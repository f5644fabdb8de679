"""`foveal bench throughput`."""

import argparse
import itertools
from dataclasses import asdict

from foveal.cli.bench.flags import (
    add_dataset_flags,
    add_offline_flags,
    offline_params,
    open_dataset,
)
from foveal.cli.flags import engine_options
from foveal.utils import checks

USAGE = "--model MODEL [flags]"
PURPOSE = "Times many prompts, all submitted at once, in this process."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_dataset_flags(parser)
    add_offline_flags(parser)
    parser.epilog = "--backend also takes vllm, and vllm-chat to send every prompt as a chat."


def run(arguments: argparse.Namespace) -> None:
    from foveal.bench.offline import measure_throughput
    from foveal.bench.result_file import ResultFile
    from foveal.llm import LLM

    dataset = open_dataset(arguments)
    count = checks.integer("--num-prompts", arguments.num_prompts, low=1)
    # In vLLM's benchmark, this flag chooses between completions and chats.
    backend = getattr(arguments, "backend", None)
    chat = dataset.has_media or backend == "vllm-chat"
    if backend in ("vllm", "vllm-chat"):
        del arguments.backend
    options = engine_options(arguments)
    seed = checks.integer("--seed", options.seed, low=0)
    params = offline_params(arguments)
    file = arguments.output_json and ResultFile(arguments.output_json)

    llm = LLM(**asdict(options))
    samples = list(itertools.islice(dataset.samples(llm.get_tokenizer(), chat, seed), count))
    result = measure_throughput(llm, samples, params, chat)
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, "
        f"{result['tokens_per_second']:.2f} total tokens/s, "
        f"{result['output_tokens_per_second']:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {result['total_prompt_tokens']}\n"
        f"Total num output tokens:  {result['total_output_tokens']}"
    )
    if file:
        file.save(result)
