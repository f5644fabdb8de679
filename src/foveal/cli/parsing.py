"""argparse, with errors that say what to type instead."""

import argparse
import difflib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

MODEL_HELP = "a folder, a GGUF file, or a name on the Hugging Face hub"
QUOTE_THE_QUESTION = "put the question in quotes, and --image before each image"


class Parser(argparse.ArgumentParser):
    """`surplus` is the advice that the user gets for an argument too many."""

    def __init__(self, command: str, usage: str, description: str, surplus: str = "") -> None:
        self._flags: list[str] = []
        super().__init__(f"foveal {command}", f"%(prog)s {usage}", description, allow_abbrev=False)
        self._surplus = surplus or "--help lists what it takes"
        self.origin = ""  # The file and line that the words came from. It starts each error.

    def add_argument(self, *names: str, group: Any = None, **how: Any) -> argparse.Action:
        """Also remembers the flag, to suggest it. A group's own `add_argument` would not."""
        add = group.add_argument if group else super().add_argument
        action: argparse.Action = add(*names, **how)
        self._flags += action.option_strings
        return action

    def add_model(self) -> None:
        self.add_argument("model", metavar="MODEL", help=MODEL_HELP)

    def parse(
        self, words: Sequence[str], start: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        arguments, others = self.parse_known_intermixed_args(words, start)
        if flags := [word.partition("=")[0] for word in others if word.startswith("-")]:
            close = difflib.get_close_matches(flags[0], self._flags, 1, cutoff=0.75)
            remedy = f"did you mean {close[0]}?" if close else "--help lists them"
            self.error(f"{flags[0]} is not a flag; {remedy}")
        if others:
            self.error(f"the argument {others[0]!r} has no place; {self._surplus}")
        return arguments

    def error(self, message: str) -> NoReturn:
        super().error(self.origin + message)


def choose(
    menu: argparse.ArgumentParser, noun: str, meanings: Mapping[str, str], words: Sequence[str]
) -> str:
    """Returns the first word, which must be a choice. Otherwise shows the choices and exits."""
    # A subparser cannot take a positional argument after a flag, so these only fill the help.
    choices = menu.add_subparsers(title=f"{noun}s", dest="choice", metavar=noun.upper())
    for name, meaning in meanings.items():
        choices.add_parser(name, help=meaning)
    menu.epilog = f"`{menu.prog} {noun.upper()} --help` lists its flags."
    chosen: str | None = menu.parse_known_args(words[:1])[0].choice
    if chosen is None:
        menu.print_help(sys.stderr)
        menu.exit(2, f"\n{menu.prog}: error: the {noun} must come first\n" if words else None)
    return chosen
