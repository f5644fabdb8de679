"""The JSON files of a checkpoint."""

import json
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from foveal.errors import ModelError

T = TypeVar("T")
N = TypeVar("N", int, float)


class Settings:
    """A JSON object whose getters name the file and the key when a value is unusable."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, required: bool = True) -> "Settings":
        if not required and not path.is_file():
            return cls({}, path.name)
        try:
            values = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise ModelError(f"{path.parent} has no {path.name}") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} cannot be read: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return cls(values, path.name)

    def get(self, key: str, default: T) -> T:
        """Returns the value, which must have the type of `default`. Null counts as absent."""
        value = self.values.get(key)
        if value is None:
            return default
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        if not isinstance(value, type(default)):
            kind = type(default).__name__
            raise ModelError(f"{self.origin}: {key} must be of type {kind}, not {value!r}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer. Without a default, the key must be present."""
        return self._positive(key, self.get(key, default or 0))

    def positive(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, float(default or 0)))

    def sizes(self, key: str, default: Sequence[int]) -> list[int]:
        values = self.get(key, list(default))
        if not all(type(value) is int and value >= 0 for value in values):
            raise ModelError(f"{self.origin}: {key} must list whole numbers, not {values}")
        return values

    def numbers(self, key: str, count: int, default: Sequence[float] = ()) -> tuple[float, ...]:
        values = self.get(key, list(default))
        if len(values) != count or not all(type(value) in (int, float) for value in values):
            raise ModelError(f"{self.origin}: {key} must list {count} numbers")
        return tuple(values)

    def factors(self, key: str, count: int, default: Sequence[float] = ()) -> tuple[float, ...]:
        return tuple(self._positive(key, value) for value in self.numbers(key, count, default))

    def require(self, key: str, *implemented: object) -> None:
        """Refuses a value that is not one of `implemented`. The key may be absent."""
        if (value := self.values.get(key)) is not None and value not in implemented:
            raise ModelError(f"{self.origin}: {key}={reprlib.repr(value)} is not supported")

    def require_only(self, keys: Collection[str]) -> None:
        for key in sorted(self.values.keys() - keys):
            self.require(key)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict[str, Any]()), f"{self.origin}, {key}")

    def overridden(self, overrides: Mapping[str, Any]) -> "Settings":
        return Settings(merged(self.values, overrides), self.origin)

    def with_defaults(
        self, defaults: Mapping[str, Any], nullable: Collection[str] = ()
    ) -> "Settings":
        """Fills in what is absent or null. A null under a nullable key stays."""
        given = {k: v for k, v in self.values.items() if v is not None or k in nullable}
        return Settings({**defaults, **given}, self.origin)

    def _positive(self, key: str, value: N) -> N:
        if not 0 < value < math.inf:
            absent = self.values.get(key) is None
            problem = "is missing" if absent else f"must be positive, not {value}"
            raise ModelError(f"{self.origin}: {key} {problem}")
        return value


def merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result
