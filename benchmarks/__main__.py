"""Runs one benchmark. Each is a module with a `parser`, whose flags its `main` takes by name."""

import argparse
import ast
import importlib.util
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from foveal import FovealError

MODULES = {
    name.replace("_", "-"): f"benchmarks.{name}"
    for _, name, _ in pkgutil.iter_modules([Path(__file__).parent])
    if name not in ("__main__", "common")
}


def run(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", epilog="NAME --help gives its flags.")
    names = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, module in MODULES.items():
        # It is read and not imported, since PyTorch would count in another benchmark's memory.
        source = Path(importlib.util.find_spec(module).origin).read_text()
        names.add_parser(name, help=ast.get_docstring(ast.parse(source)).splitlines()[0])
    command = importlib.import_module(MODULES[name := parser.parse_args(words[:1]).name])
    command.parser.prog = f"{parser.prog} {name}"
    command.main(**vars(command.parser.parse_args(words[1:])))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # A table's rows can be minutes apart.
    # Servers have sessions of their own, and may be frozen: only an orderly exit ends them.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        run(sys.argv[1:])
    except FovealError as error:
        sys.exit(f"error: {error}")
