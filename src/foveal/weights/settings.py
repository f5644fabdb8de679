"""The JSON files of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from foveal.errors import ModelError

T = TypeVar("T")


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
        """The value, which must have the type of `default`. Null counts as absent."""
        value = self.values.get(key)
        if value is None:
            return default
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        if not isinstance(value, type(default)):
            kind = type(default).__name__
            raise ModelError(f"{self.origin}: {key} must be of type {kind}, not {value!r}")
        return value

    def size(self, key: str, default: int) -> int:
        value = self.get(key, default)
        if value <= 0:
            raise ModelError(f"{self.origin}: {key} must be positive, not {value}")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict[str, Any]()), f"{self.origin}, {key}")

    def overridden(self, overrides: Mapping[str, Any]) -> "Settings":
        return Settings(merged(self.values, overrides), self.origin)


def merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result
