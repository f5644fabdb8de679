"""From declared options to flags, in every spelling that vLLM takes, and back to options."""

import argparse
import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from foveal.cli.parsing import Parser
from foveal.hub.settings import merged
from foveal.options import SYNONYMS, EngineOptions
from foveal.utils.argparse_utils import json_or_text
from foveal.utils.options import Declaration, Flags, flag
from foveal.vllm_flags import ACCEPTED_FLAGS, REFUSED_FLAGS, SHORT

T = TypeVar("T")

SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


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
    hidden = {name: kind for name, (kind, _, _) in SYNONYMS.items()}
    hidden |= {name: each.kind for name, each in (ACCEPTED_FLAGS | REFUSED_FLAGS).items()}
    for name, kind in () if only else hidden.items():
        _add(parser, engine, name, Declaration(kind, argparse.SUPPRESS))


def options_from(arguments: argparse.Namespace, kind: type[T]) -> T:
    """Makes a dataclass from the flags that are its fields."""
    names = [option.name for option in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(arguments, name) for name in names if name in arguments})


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    names = set(EngineOptions.keywords())
    return EngineOptions.from_keywords(**{k: v for k, v in vars(arguments).items() if k in names})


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
    add = (
        partial(parser.add_argument, group=group)
        if isinstance(parser, Parser)
        else group.add_argument
    )
    add(*spellings, help=declared.meaning, **how)


def _integer(text: str) -> int | str:
    """Reads a whole number, where `1k` is 1000, and `1K` is 1024."""
    try:
        if text[-1:] in SUFFIXES:
            return round(float(text[:-1]) * SUFFIXES[text[-1]])
        return text if text == "auto" else int(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _object(text: str) -> dict[str, Any]:
    """Reads JSON, the older `image=4,video=1`, or a Python literal, whose keys can be tuples."""
    if re.fullmatch(r"\w+=[^,]+(,\w+=[^,]+)*", text):
        pairs = (pair.partition("=") for pair in text.split(","))
        return {key: json_or_text(value) for key, _, value in pairs}
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(value := parse(text), dict):
                return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"key\": 4}}'")
