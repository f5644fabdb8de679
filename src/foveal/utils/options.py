"""The one way to declare an option. Its keyword, its flag, its help and its checks all follow."""

import os
from collections.abc import Collection
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NamedTuple

from foveal.errors import InputError
from foveal.utils import checks


class Declaration(NamedTuple):
    kind: type  # The flag's type. `object` is text on the command line, and anything in Python.
    meaning: str
    choices: Collection[object] = ()
    low: float = float("-inf")
    high: float = float("inf")
    also: Collection[object] = ()  # Values that are taken as they are, such as "auto" for a number.
    aliases: Collection[str] = ()  # Other spellings of the flag.
    repeats: bool = False  # Whether a list's flag takes one word, and is given once for each.
    separator: str = ""  # With one, a dict is given as words such as KEY=VALUE.

    def checked(self, name: str, value: Any) -> object:
        if value in list(self.also):
            return value
        if self.choices:
            checks.one_of(name, value, self.choices)
        elif self.kind in (int, float):
            check = checks.integer if self.kind is int else checks.number
            return check(name, value, self.low, self.high)
        elif self.kind is str:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            return checks.string(name, text)
        elif self.kind is Path:
            return Path(os.path.expanduser(value))
        elif self.kind is list:
            return [checks.string(f"each of {name}", item) for item in checks.items(name, value)]
        elif self.separator and isinstance(value, list):
            pairs = [word.partition(self.separator) for word in value]
            if not all(key.strip() and found for key, found, _ in pairs):
                raise InputError(f"{name} takes pairs of the form NAME{self.separator}VALUE")
            return {key.strip(): text.strip() for key, _, text in pairs}
        elif self.kind is dict:
            return checks.mapping(name, value)
        elif self.kind is bool:
            return checks.boolean(name, value)
        return value


def option(default: Any, kind: type, meaning: str, **limits: Any) -> Any:
    """A field of a dataclass that derives from `Options`. `limits` are those of `Declaration`."""
    metadata = {"option": Declaration(kind, meaning, **limits)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Options:
    """Checks each field by its declaration. A subclass adds the rules that span several fields."""

    def __post_init__(self) -> None:
        for entry in fields(self):  # type: ignore[arg-type]
            value = getattr(self, entry.name)
            if entry.metadata and value is not entry.default:
                name = flag(entry.name) if isinstance(self, Flags) else entry.name
                setattr(self, entry.name, entry.metadata["option"].checked(name, value))


class Flags(Options):
    """Options that only a command takes, so their errors name the flag and not the keyword."""
