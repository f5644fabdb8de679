"""The JSON files of a checkpoint."""

import json
import math
import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from foveal.errors import ModelError

T = TypeVar("T")
N = TypeVar("N", int, float)

# No published model comes near these. Work and memory grow with a size before any tensor can
# contradict it, and the kernels count in 32 bits.
MAX_COUNT, MAX_WIDTH, MAX_SIZE = 1 << 12, 1 << 20, (1 << 31) - 1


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
        if isinstance(default, float) and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)
        if not isinstance(value, type(default)):
            kind = type(default).__name__
            raise ModelError(f"{self.origin}: {key} must be of type {kind}, not {value!r}")
        return value

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        """Returns a positive integer. Without a default, the key must be present."""
        return self._at_most(key, self._positive(key, self.get(key, default or 0)), most)

    def count(self, key: str, default: int | None = None) -> int:
        """A size such as the number of layers, heads or experts, or of a head's channels."""
        return self.size(key, default, MAX_COUNT)

    def width(self, key: str, default: int | None = None) -> int:
        """A size such as the number of a matrix's rows."""
        return self.size(key, default, MAX_WIDTH)

    def positive(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, float(default or 0)))

    def sizes(self, key: str, default: Sequence[int]) -> list[int]:
        values = self.get(key, list(default))
        if not all(type(value) is int and value >= 0 for value in values):
            raise ModelError(f"{self.origin}: {key} must list whole numbers, not {values}")
        return [self._at_most(key, value, MAX_WIDTH) for value in values]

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

    def require_present(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key) is None:
                raise ModelError(f"{self.origin}: {key} is missing")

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
            self.require_present(key)
            raise ModelError(f"{self.origin}: {key} must be positive, not {value}")
        return value

    def _at_most(self, key: str, value: int, most: int) -> int:
        if value > most:
            raise ModelError(f"{self.origin}: {key} must be at most {most:,}, not {value:,}")
        return value


def merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result
