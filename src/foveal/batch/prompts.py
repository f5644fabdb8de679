"""A job's prompts, with an item's columns in the places that name them in braces."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from foveal.errors import InputError
from foveal.utils.notices import warn_once

PLACE = re.compile(r"\{([^{}\n]{1,200})\}")
NAME = re.compile(r"\w[\w .-]{0,79}")  # Braces around these words were surely meant as a place.


class Template:
    """Braces that name no item's column stay as they are, as in an example of JSON."""

    def __init__(self, *prompts: str | None, is_exact: bool = False) -> None:
        """`is_exact` is for jobs of rules 2, whose places are metadata, spelled as in the list."""
        self.is_exact = is_exact
        found = dict.fromkeys(PLACE.findall("\n".join(filter(None, prompts))))
        self._places = [place for place in found if not is_exact or NAME.fullmatch(place)]
        self._used: set[str] = set()

    def columns(self, names: Iterable[Any]) -> dict[str, Any]:
        """Maps each place to the column that it names, in the order of the columns."""
        pairs = [(p, name) for name in names for p in self._places if self._is_named(name, p)]
        exact = {place for place, name in pairs if place == name}
        found: dict[str, Any] = {}
        for place, name in pairs:
            if (place == name or place not in exact) and found.setdefault(place, name) != name:
                raise InputError(f"the prompt's {{{place}}} may be {found[place]!r} or {name!r}")
        return found

    def uses(self, name: str) -> bool:
        return any(self._is_named(name, place) for place in self._places)

    def note(self, values: Mapping[str, Any]) -> None:
        self._used.update(values)

    def filled(self, prompt: str | None, values: Mapping[str, Any]) -> str:
        """`values` are an item's, by their places."""
        self.note(values)
        if missing := self._used - values.keys():
            raise InputError(f"it has no {min(missing)!r}, which the prompt uses")
        for place in self._places:
            if place not in self._used and NAME.fullmatch(place.strip()):
                warn_once("no column is named %a, so the prompt keeps those braces", place)
        return PLACE.sub(lambda m: _text(values[m[1]]) if m[1] in values else m[0], prompt or "")

    def _is_named(self, name: object, place: str) -> bool:
        return name == place or (not self.is_exact and plain_name(name) == plain_name(place))


@lru_cache(1024)
def plain_name(name: object) -> str:
    """People spell a column in any case, and with spaces, dashes or underscores."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", str(name)).strip().lower())


def _text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
