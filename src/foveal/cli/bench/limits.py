"""`foveal bench limits`."""

import argparse
from pathlib import Path

from foveal.cli.bench.flags import add
from foveal.utils import checks, host

USAGE = "[flags]"
PURPOSE = "Measures the most that this machine can multiply and read."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add(parser, "num_threads", int, "the threads to measure on", default=host.usable_cores())
    add(parser, "output_json", Path, "a file for the result")


def run(arguments: argparse.Namespace) -> None:
    from foveal.backends.native import chosen_isa
    from foveal.bench.limits import measure_limits
    from foveal.bench.result_file import ResultFile

    threads = checks.integer("--num-threads", arguments.num_threads, low=1)
    file = arguments.output_json and ResultFile(arguments.output_json)
    limits = measure_limits(threads)
    print(
        f"Instruction set: {chosen_isa()}\n"
        f"Threads: {threads}\n"
        f"Multiplication (GFLOP/s): {limits.flops / 1e9:.1f}\n"
        f"Read bandwidth (GB/s): {limits.bandwidth / 1e9:.1f}"
    )
    if file:
        file.save({"isa": chosen_isa(), "num_threads": threads, **limits._asdict()})
