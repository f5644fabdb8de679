"""The flags that several benchmarks take."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from pathlib import Path

SHARED = {
    "--checkpoints": {
        "type": Path,
        "default": Path("build/checkpoints"),
        "help": "keeps the random ones (default: %(default)s)",
    },
    "--peers": {"type": Path, "metavar": "TOML", "help": "the commands that start other engines"},
    "--variant": {
        "action": "append",
        "metavar": "'NAME: SETTINGS'",
        "help": "a further engine, Foveal-NAME: environment variables, then flags",
    },
    "--llama-cpp": {"type": Path, "help": "its source tree, with build/bin/llama-server"},
    "--skip": {"nargs": "+", "default": [], "help": "engines with these words in their names"},
}


def new_parser(description: str, *shared: str, rounds: int | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
    )
    for flag in shared:
        parser.add_argument(flag, **SHARED[flag])
    if rounds:
        parser.add_argument("--rounds", type=count, default=rounds, help="default: %(default)s")
    return parser


def not_skipped(engines: Iterable[str], skip: list[str], llama_cpp: Path | None) -> list[str]:
    words = skip if llama_cpp else [*skip, "llama.cpp"]
    return [name for name in engines if not any(word in name for word in words)]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
