"""`foveal bench latency`."""

import argparse
from dataclasses import asdict, replace

from foveal.cli.bench.flags import add, add_offline_flags, offline_params
from foveal.cli.flags import engine_options, flag
from foveal.utils import checks

USAGE = "--model MODEL [flags]"
PURPOSE = "Times one batch of random prompts, again and again, in this process."
# The default, the least value and the meaning.
COUNTS = {
    "input_len": (32, 1, "tokens of a prompt"),
    "output_len": (128, 1, "tokens of an answer"),
    "batch_size": (8, 1, "prompts in the batch"),
    "num_iters_warmup": (10, 0, "runs before the timed ones"),
    "num_iters": (30, 1, "timed runs"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(enable_prefix_caching=False)
    parser.epilog = "Prefix caching is off unless asked for: the batch is the same every time."
    add_offline_flags(parser)
    for name, (default, _, meaning) in COUNTS.items():
        add(parser, name, int, meaning, default=default)


def run(arguments: argparse.Namespace) -> None:
    from foveal.bench.offline import measure_latency, random_batch
    from foveal.bench.result_file import ResultFile
    from foveal.llm import LLM

    for name, (_, least, _) in COUNTS.items():
        checks.integer(flag(name), getattr(arguments, name), low=least)
    options = engine_options(arguments)
    seed = checks.integer("--seed", options.seed, low=0)
    params = replace(offline_params(arguments), max_tokens=arguments.output_len)
    file = arguments.output_json and ResultFile(arguments.output_json)

    llm = LLM(**asdict(options))
    batch = random_batch(llm, arguments.batch_size, arguments.input_len, seed)
    result = measure_latency(llm, batch, params, arguments.num_iters_warmup, arguments.num_iters)
    print(f"Avg latency: {result['avg_latency']} seconds")
    print(f"Std latency: {result['std_latency']} seconds")
    for rank, seconds in result["percentiles"].items():
        print(f"{rank}% percentile latency: {seconds} seconds")
    if file:
        file.save(result)
