"""Checks of the values that callers pass, with messages that name the argument."""

import math
import numbers
import reprlib
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from foveal.errors import InputError


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer, not {reprlib.repr(value)}")
    _within(name, int(value), low, high)
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    # JSON can hold an integer that no float can.
    is_huge = isinstance(value, int) and abs(value) > sys.float_info.max
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or is_huge
        or not math.isfinite(value)
    ):
        raise InputError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    _within(name, float(value), low, high)
    return float(value)


def positive(name: str, value: object, high: float = math.inf) -> float:
    checked = number(name, value, high=high)
    if checked <= 0:
        raise InputError(f"{name} must be above 0, not {value}")
    return checked


def boolean(name: str, value: object) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {reprlib.repr(value)}")
    return value


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise InputError(f"{name}={reprlib.repr(value)} is not supported; it can be {listed}")


def mapping(name: str, value: object, keys: Collection[str] | None = None) -> dict[Any, Any]:
    """A copy of a dict, where None counts as empty. With `keys`, any other key is refused."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {reprlib.repr(value)}")
    for key in value:
        if keys is not None and key not in keys:
            taken = ", ".join(keys) or "nothing"
            raise InputError(f"{name} does not support {key!r}; it takes {taken}")
    return dict(value)


def items(name: str, value: object) -> list[Any]:
    """A copy of a list or the like, where None counts as empty."""
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise InputError(f"{name} must be a list, not {reprlib.repr(value)}")
    return list(value)


@contextmanager
def about(param: str) -> Iterator[None]:
    """Sets `param` on each InputError that names no argument yet."""
    try:
        yield
    except InputError as error:
        error.param = error.param or param
        raise


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Begins the message of each InputError with the name of what is at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _within(name: str, value: float, low: float, high: float) -> None:
    if value < low:
        raise InputError(f"{name} must be at least {low}, not {value}")
    if value > high:
        raise InputError(f"{name} must be at most {high}, not {value}")
