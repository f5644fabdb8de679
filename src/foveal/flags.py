"""Command lines: from declared options to flags, in every spelling that vLLM takes, and back."""

import argparse
import ast
import difflib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from foveal import removed
from foveal.hub.settings import merged
from foveal.options import SYNONYMS, EngineOptions
from foveal.utils.options import Declaration, Flags, flag
from foveal.vllm_flags import ACCEPTED_FLAGS, REFUSED_FLAGS, SHORT

T = TypeVar("T")

MODEL_HELP = "a folder, a GGUF file, or a name on the Hugging Face hub"
QUOTE_THE_QUESTION = "put the question in quotes, and --image before each image"
SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """For scripts that build their command line with `EngineArgs.add_cli_args`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = respelled(sys.argv[1:] if args is None else args)
        return super().parse_known_args(words, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, others = self.parse_known_args(args, namespace)
        _refuse_removed(self, others)
        if others:
            self.error(f"unrecognized arguments: {' '.join(others)}")
        return arguments


class Parser(argparse.ArgumentParser):
    """`surplus` is the advice that the user gets for an argument too many."""

    def __init__(self, command: str, usage: str, description: str, surplus: str = "") -> None:
        self.flags: list[str] = []  # To suggest. Those that --help hides are here too.
        super().__init__(f"foveal {command}", f"%(prog)s {usage}", description, allow_abbrev=False)
        self._surplus = surplus or "--help lists what it takes"
        self.origin = ""  # The file and line that the words came from. It starts each error.

    def add_argument(self, *names: str, **how: Any) -> argparse.Action:
        action = super().add_argument(*names, **how)
        self.flags += action.option_strings
        return action

    def add_model(self) -> None:
        self.add_argument("model", metavar="MODEL", help=MODEL_HELP)

    def parse(
        self, words: Sequence[str], start: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        arguments, others = self.parse_known_intermixed_args(respelled(words), start)
        _refuse_removed(self, others)
        if flags := [word.partition("=")[0] for word in others if word.startswith("-")]:
            close = difflib.get_close_matches(flags[0], self.flags, 1, cutoff=0.75)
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


def respelled(words: Sequence[str]) -> list[str]:
    """Turns `--a_b` into `--a-b`, and `--flag.key value` into `--flag '{"key": value}'`."""
    result: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return [*result, word, *rest]
        if not (
            match := re.fullmatch(r"(--[\w-]+|-(?:O|[acs]c)(?=\.))((?:\.\w+)*)(=.*)?", word, re.S)
        ):
            result.append(word)
            continue
        name, path, inline = match[1].replace("_", "-"), match[2], match[3] or ""
        if path:
            value = json_or_text(inline[1:] if inline else next(rest, ""))
            for key in reversed(path[1:].split(".")):
                value = {key: value}
            inline = f"={json.dumps(value)}"
        result.append(name + inline)
    return result


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def add_flags(
    parser: argparse.ArgumentParser, title: str, options: Any, only: Sequence[str] = ()
) -> Any:
    """Adds a group with a flag for each field of a dataclass.

    An absent flag sets no attribute, unless the parser has a default for it already.
    """
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for option in fields(options):
        if option.metadata and (not only or option.name in only):
            declared = option.metadata["option"]
            meaning = declared.meaning
            meaning += f": {', '.join(declared.choices)}" if declared.choices else ""
            if (default := parser.get_default(option.name)) is None:
                make = option.default_factory
                default = option.default if make is MISSING else make()
            if isinstance(default, bool):
                default = "on" if default else "off"
            if default not in (None, "", {}):
                meaning += f" (default: {default})"
            # A keyword's choices have aliases, which only its dataclass knows.
            choices = declared.choices if issubclass(options, Flags) else ()
            _add(parser, group, option.name, declared._replace(meaning=meaning, choices=choices))
    return group


def add_engine_flags(parser: argparse.ArgumentParser, only: Sequence[str] = ()) -> None:
    engine = add_flags(parser, "engine", EngineOptions, only)
    hidden = SYNONYMS | {name: each.kind for name, each in (ACCEPTED_FLAGS | REFUSED_FLAGS).items()}
    for name, kind in () if only else hidden.items():
        _add(parser, engine, name, Declaration(kind, argparse.SUPPRESS))


def options_from(arguments: argparse.Namespace, kind: type[T]) -> T:
    """Makes a dataclass from the flags that are its fields."""
    names = [option.name for option in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(arguments, name) for name in names if name in arguments})


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    names = set(EngineOptions.keywords())
    return EngineOptions.from_keywords(**{k: v for k, v in vars(arguments).items() if k in names})


def _refuse_removed(parser: argparse.ArgumentParser, unknown: Sequence[str]) -> None:
    for word in unknown:
        name = word.partition("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_")
        if word.startswith("--") and (message := removed.complaint("option", name)):
            parser.error(message)


class _MergeObjects(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None) or {}, values))


class _Listed(argparse.Action):
    """Takes several words, or one JSON list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        listed = json_or_text(values[0]) if len(values) == 1 else None
        setattr(namespace, self.dest, listed if isinstance(listed, list) else values)


def _add(parser: argparse.ArgumentParser, group: Any, name: str, declared: Declaration) -> None:
    spellings = [flag(name), *declared.aliases, *(short for short in SHORT if SHORT[short] == name)]
    by_kind: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        dict: {"action": _MergeObjects, "type": _object, "metavar": "JSON"},
        list: {"action": _Listed, "nargs": "+", "metavar": "TEXT"},
        int: {"type": _integer, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        Path: {"metavar": "PATH"},
    }
    how = by_kind.get(declared.kind, {"metavar": "TEXT", "choices": declared.choices or None})
    if declared.repeats:
        how = {"action": "append", "metavar": "TEXT"}
    elif declared.separator:
        how = {"action": "extend", "nargs": "+", "metavar": f"KEY{declared.separator}VALUE"}
    elif declared.kind is object and name in REFUSED_FLAGS:
        how = {"type": json_or_text}
    action = group.add_argument(*spellings, help=declared.meaning, **how)
    if isinstance(parser, Parser):
        parser.flags += action.option_strings


def _integer(text: str) -> int | str:
    """Reads a whole number, where `1k` is 1000, and `1K` is 1024."""
    try:
        if text[-1:] in SUFFIXES:
            return round(float(text[:-1]) * SUFFIXES[text[-1]])
        return text if text == "auto" else int(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _object(text: str) -> dict[str, Any]:
    """Reads JSON, or a Python literal, whose keys can be tuples."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(value := parse(text), dict):
                return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"key\": 4}}'")
