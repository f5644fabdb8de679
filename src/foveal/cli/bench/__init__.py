"""`foveal bench`: one of four benchmarks."""

import argparse

from foveal.cli.bench import latency as bench_latency
from foveal.cli.bench import limits as bench_limits
from foveal.cli.bench import serve as bench_serve
from foveal.cli.bench import throughput as bench_throughput
from foveal.cli.parsing import Parser, choose

BENCHMARKS = {
    "serve": bench_serve,
    "latency": bench_latency,
    "throughput": bench_throughput,
    "limits": bench_limits,
}


def parse(words: list[str]) -> argparse.Namespace:
    menu = argparse.ArgumentParser(
        prog="foveal bench", description="Measures speed.", allow_abbrev=False
    )
    name = choose(menu, "benchmark", {k: module.PURPOSE for k, module in BENCHMARKS.items()}, words)
    module = BENCHMARKS[name]
    parser = Parser(f"bench {name}", module.USAGE, module.PURPOSE)
    parser.set_defaults(benchmark=name)
    module.add_flags(parser)
    return parser.parse(words[1:])


def run(arguments: argparse.Namespace) -> None:
    BENCHMARKS[arguments.benchmark].run(arguments)
