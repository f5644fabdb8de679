"""`foveal rm`: deletes models from the hub's cache."""

import argparse

from foveal.flags import Parser, add_engine_flags
from foveal.hub.names import size_text
from foveal.hub.removal import Removal


def parser() -> Parser:
    parser = Parser(
        "rm",
        "MODEL... [flags]",
        "Deletes models from the hub's cache, which other programs share, in all their revisions.",
    )
    parser.add_argument("names", metavar="MODEL", nargs="+", help="a name from `foveal list --all`")
    add_engine_flags(parser, only=("download_dir",))
    return parser


def run(arguments: argparse.Namespace) -> None:
    cache_dir = getattr(arguments, "download_dir", None)
    # A wrong name is found before anything is deleted.
    for removal in dict.fromkeys([Removal.of(name, cache_dir) for name in arguments.names]):
        print(f"deleted {removal.name}, which frees {size_text(removal.carry_out())}")
