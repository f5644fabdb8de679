"""A job's prompt, with an item's columns in the places that name them in braces."""

import json
import re
from collections.abc import Mapping
from typing import Any

from foveal.errors import InputError
from foveal.utils.notices import warn_once

PLACE = re.compile(r"\{(\w[\w .-]{0,79})\}")


class Template:
    """Braces that name no item's column stay as they are, as in an example of JSON."""

    def __init__(self, prompt: str | None, has_places: bool) -> None:
        self._prompt = prompt or ""
        self.names = set(PLACE.findall(self._prompt)) if has_places else set()
        self._used: set[str] = set()

    def note(self, columns: Mapping[str, Any]) -> None:
        self._used.update(columns)

    def filled(self, columns: Mapping[str, Any]) -> str:
        self.note(columns)
        if missing := self._used - columns.keys():
            raise InputError(f"it has no {min(missing)!r}, which the prompt uses")
        for name in self.names - self._used:
            warn_once("no column is named %a, so the prompt keeps those braces", name)
        return PLACE.sub(lambda m: _text(columns[m[1]]) if m[1] in columns else m[0], self._prompt)


def _text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
