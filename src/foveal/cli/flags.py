"""The engine's options as flags, in every spelling that vLLM takes."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from foveal.hub.settings import merged
from foveal.options import FIXED, NO_EFFECT, SYNONYMS, EngineOptions

SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
}
VALUED_WITHOUT_EFFECT = ("swap_space", "guided_decoding_backend")
SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_flags(
    parser: argparse.ArgumentParser, title: str, options: Any, only: Sequence[str] = ()
) -> Any:
    """A group with a flag for each field of a dataclass.

    An absent flag sets no attribute, unless the parser has a default for it already.
    """
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for option in fields(options):
        if option.metadata and (not only or option.name in only):
            kind, meaning, choices, *_ = option.metadata["option"]
            meaning += f": {', '.join(choices)}" if choices else ""
            default = parser.get_default(option.name)
            default = option.default if default is None else default
            if isinstance(default, bool):
                default = "on" if default else "off"
            if default not in (None, ""):
                meaning += f" (default: {default})"
            _add(group, option.name, str if kind is object else kind, meaning)
    return group


def add_engine_flags(parser: argparse.ArgumentParser, only: Sequence[str] = ()) -> None:
    engine = add_flags(parser, "engine", EngineOptions, only)
    if only:
        return
    for name, (kind, _, _) in SYNONYMS.items():
        _add(engine, name, kind, argparse.SUPPRESS)
    for name in NO_EFFECT:
        _add(engine, name, str if name in VALUED_WITHOUT_EFFECT else bool, argparse.SUPPRESS)
    for name, values in FIXED.items():
        _add(engine, name, str if values[0] is None else type(values[0]), argparse.SUPPRESS)


def given(arguments: argparse.Namespace, options: Any) -> dict[str, Any]:
    """The flags that are fields of a dataclass."""
    return {f.name: getattr(arguments, f.name) for f in fields(options) if f.name in arguments}


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    names = {option.name for option in fields(EngineOptions)}.union(NO_EFFECT, FIXED, SYNONYMS)
    return EngineOptions.from_keywords(**{k: v for k, v in vars(arguments).items() if k in names})


def respelled(words: Sequence[str]) -> list[str]:
    """Turns `--a_b` into `--a-b`, and `--flag.key value` into `--flag '{"key": value}'`."""
    result: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return [*result, word, *rest]
        if not (match := re.fullmatch(r"(--[\w-]+)((?:\.\w+)*)(=.*)?", word, re.S)):
            result.append(word)
            continue
        name, path, inline = match[1].replace("_", "-"), match[2], match[3] or ""
        if path:
            value = _json_or_text(inline[1:] if inline else next(rest, ""))
            for key in reversed(path[1:].split(".")):
                value = {key: value}
            inline = f"={json.dumps(value)}"
        result.append(name + inline)
    return result


class MergeObjects(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None) or {}, values))


class _Listed(argparse.Action):
    """Takes several words, or one JSON list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        listed = _json_or_text(values[0]) if len(values) == 1 else None
        setattr(namespace, self.dest, listed if isinstance(listed, list) else values)


def _add(group: Any, name: str, kind: type, meaning: str) -> None:
    spellings = [flag(name), *([SHORT[name]] if name in SHORT else [])]
    how: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        dict: {"action": MergeObjects, "type": _object, "metavar": "JSON"},
        list: {"action": _Listed, "nargs": "+", "metavar": "TEXT"},
        int: {"type": _integer, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        str: {"metavar": "TEXT"},
    }
    group.add_argument(*spellings, help=meaning, **how[kind])


def _integer(text: str) -> int | str:
    """`1k` is 1000, and `1K` is 1024."""
    try:
        if text[-1:] in SUFFIXES:
            return round(float(text[:-1]) * SUFFIXES[text[-1]])
        return text if text == "auto" else int(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _object(text: str) -> dict[str, Any]:
    """JSON, or the older `image=4,video=1`."""
    if re.fullmatch(r"\w+=[^,]+(,\w+=[^,]+)*", text):
        pairs = (pair.partition("=") for pair in text.split(","))
        return {key: _json_or_text(value) for key, _, value in pairs}
    if not isinstance(value := _json_or_text(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"key\": 4}}'")
    return value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
