"""`foveal bench`: the flags of the four benchmarks, and the choice between them."""

import argparse
import importlib

from foveal.bench import options
from foveal.flags import MODEL_HELP, Parser, add_engine_flags, add_flags, choose

BENCHMARKS = {
    "serve": "Times streamed requests to any OpenAI-compatible server.",
    "latency": "Times one batch of random prompts, again and again, in this process.",
    "throughput": "Times many prompts, all submitted at once, in this process.",
    "limits": "Measures the most that this machine can multiply and read.",
}
DATASET_GROUPS = {
    "datasets random and random-mm": options.RandomFlags,
    "dataset random-mm": options.RandomMediaFlags,
    "dataset custom": options.CustomFlags,
}
GROUPS: dict[str, dict[str, type]] = {
    "serve": {
        "server (a key is read from OPENAI_API_KEY)": options.Server,
        "load": options.Load,
        **DATASET_GROUPS,
        "sampling (each is sent only if given)": options.Sampling,
        "report": options.Reporting,
        "result file (any of these saves one)": options.Saving,
    },
    "latency": {"benchmark": options.Latency},
    "throughput": {"benchmark": options.Offline, "prompts": options.Prompts, **DATASET_GROUPS},
    "limits": {"benchmark": options.Hardware},
}
EPILOGS = {
    "latency": "Prefix caching is off unless asked for: the batch is the same every time.",
    "throughput": "--backend also takes vllm, and vllm-chat to send every prompt as a chat.",
}


def parse(words: list[str]) -> argparse.Namespace:
    menu = argparse.ArgumentParser(
        prog="foveal bench", description="Measures speed.", allow_abbrev=False
    )
    name = choose(menu, "benchmark", BENCHMARKS, words)
    has_engine = name in ("latency", "throughput")
    usage = "--model MODEL [flags]" if has_engine else "[flags]"
    parser = Parser(f"bench {name}", usage, BENCHMARKS[name])
    parser.epilog = EPILOGS.get(name)
    parser.set_defaults(benchmark=name)
    if name == "latency":
        parser.set_defaults(enable_prefix_caching=False)
    for title, group in GROUPS[name].items():
        add_flags(parser, title, group)
    if has_engine:
        parser.add_argument("--model", required=True, help=MODEL_HELP)
        add_engine_flags(parser)
    return parser.parse(words[1:])


def run(arguments: argparse.Namespace) -> None:
    """Each benchmark is a function of its name, in a module that is too heavy for `--help`."""
    name = arguments.benchmark
    module = importlib.import_module(f"{__name__}.{'serve' if name == 'serve' else 'offline'}")
    getattr(module, name)(arguments)
