"""Turns the fields of a line into an item of work, and fills the job's prompts from them."""

import json
import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from foveal.batch.digests import digest
from foveal.errors import InputError
from foveal.media.urls import is_url
from foveal.prompts.modalities import MODALITIES
from foveal.utils import checks
from foveal.utils.notices import warn_once

MEDIA_ROLES = ("file", *MODALITIES)
ROLES = {
    "id": r"(custom_)?id",
    "prompt": r"prompt|question",
    "messages": r"messages",
    **{kind: rf"{kind}s?_?(path|url|name|\d+)?" for kind in MEDIA_ROLES},
}
OPENAI_FIELDS = ("custom_id", "method", "url", "body")
PLACE = re.compile(r"\{([^{}\n]{1,200})\}")
NAME = re.compile(r"\w[\w .-]{0,79}")  # Braces around these words were surely meant as a place.


class Record(NamedTuple):
    """One entry of the input, as it was read."""

    place: str  # Where the entry is, such as "line 7".
    value: object
    size: int = 0
    problem: str | None = None  # Why it could not be read. The value is then its text.
    is_from_python: bool = False


class Given(NamedTuple):
    """An entry's fields before the job's prompt has taken any."""

    prompt: Any
    metadata: dict[str, Any]


@dataclass
class BatchItem:
    id: str
    place: str
    size: int = 0  # The bytes of text and documents that are held while the item runs.
    problem: str | None = None
    prompt: str | None = None
    media: list[tuple[str, Any]] = field(default_factory=list)  # Roles and sources. A str is a URL.
    messages: Any = None
    request: dict[str, Any] | None = None  # A line of OpenAI's format.
    metadata: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # What fills each place of the prompt.
    given: Given | None = None  # None for a request, or if the fields could not be read.
    digested: list[Any] | None = None  # What the digest covers in the place of a page's pixels.
    page: int | None = None  # From 1, if it is one page of a document.
    file_fields: dict[str, Any] = field(default_factory=dict)  # For its row, if that is stored.
    preparation: Future[None] | None = None  # This is set when it starts.
    pixel_digest: str | None = None  # This is set when its one file has been decoded.
    is_chosen: bool = True  # False for a page that only an earlier run asked for.

    @cached_property
    def digest(self) -> str:
        if self.problem:
            return digest(self.problem)
        if self.request is not None:
            return digest([self.request.get("url"), self.request.get("body")])
        return self.digest_with(self.digested or [source for _, source in self.media])

    def digest_with(self, media: list[Any]) -> str:
        return digest([self.prompt, media, self.messages, *filter(None, [self.columns])])

    def part(self, number: int, unit: str, source: object, identity: object) -> "BatchItem":
        """A page or another `unit` of the item's one file. Its digest covers `identity`."""
        id_, place = f"{self.id}#{unit}={number}", f"{self.place}, {unit} {number}"
        media = [("file", source)]
        return replace(
            self, id=id_, place=place, size=0, page=number, media=media, digested=[identity]
        )

    def row(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields of an answer or an error, among those that say whose they are."""
        row = {"id": self.id, **({"page": self.page} if self.page else {}), **fields}
        if self.metadata:
            row["metadata"] = self.metadata
        if self.pixel_digest and not fields.get("error"):
            row["pixel_digest"] = self.pixel_digest
        return row | self.file_fields | {"digest": self.digest}


def source_of(id_: str, page: int | None) -> str:
    """The id of the item that this one is a part of, or else its own."""
    return id_.rpartition("#")[0] if page else id_


class Template:
    """Braces that name no item's column stay as they are, as in an example of JSON."""

    def __init__(self, *prompts: str | None) -> None:
        self._places = [*dict.fromkeys(PLACE.findall("\n".join(filter(None, prompts))))]
        self._used: set[str] = set()

    def columns(self, names: Iterable[Any]) -> dict[str, Any]:
        """Maps each place to the column that it names, in the order of the columns."""
        pairs = [(p, name) for name in names for p in self._places if _names(p, name)]
        exact = {place for place, name in pairs if place == name}
        found: dict[str, Any] = {}
        for place, name in pairs:
            if (place == name or place not in exact) and found.setdefault(place, name) != name:
                raise InputError(f"the prompt's {{{place}}} may be {found[place]!r} or {name!r}")
        return found

    def uses(self, name: str) -> bool:
        return any(_names(place, name) for place in self._places)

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


def _names(place: str, column: object) -> bool:
    return _plain_name(column) == _plain_name(place)


@lru_cache(1024)
def _plain_name(name: object) -> str:
    """People spell a column in any case, and with spaces, dashes or underscores."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", str(name)).strip().lower())


def _text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


@lru_cache(256)
def role_of(name: object) -> str | None:
    plain = _plain_name(name)
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), None)


def is_text_column(name: str) -> bool:
    return name.strip().lower() in ("text", "input")


def read_item(record: Record, id_: str, folder: Path, template: Template) -> BatchItem:
    """Never raises: a bad record gives an item with a problem. Paths start from `folder`.

    `id_` is for a record that has none.
    """
    item = BatchItem(id_, record.place, record.size, record.problem)
    if record.problem:
        item.request = {} if '"custom_id"' in str(record.value) else None
        return item
    try:
        if not isinstance(record.value, Mapping):
            raise InputError(f"it must be an object, not {reprlib.repr(record.value)}")
        if "body" in record.value and record.value.keys() & {"custom_id", "method"}:
            _read_request(item, record.value)
        else:
            _read_fields(item, record.value, folder, template)
        if record.is_from_python:  # A Python value may be circular, or have keys that JSON cannot.
            item.digest  # noqa: B018
    except (ValueError, TypeError, RecursionError) as error:
        item.problem = str(error)
    return item


def _read_request(item: BatchItem, fields: Mapping[str, Any]) -> None:
    item.request = dict(fields)
    item.id = _id(fields.get("custom_id")) or item.id
    item.metadata = _as_json({k: v for k, v in fields.items() if k not in OPENAI_FIELDS})


def _read_fields(
    item: BatchItem, fields: Mapping[str, Any], folder: Path, template: Template
) -> None:
    roles = {name: role_of(name) for name in fields}
    filled = {name: role for name, role in roles.items() if role and not _is_blank(fields[name])}

    def only(role: str) -> Any:
        names = [name for name in filled if filled[name] == role]
        if len(names) > 1:
            raise InputError(f"it has both {names[0]!r} and {names[1]!r}")
        return fields[names[0]] if names else None

    item.id = _id(only("id")) or item.id
    item.metadata = _as_json({name: fields[name] for name in fields if not roles[name]})
    prompt, item.messages = only("prompt"), only("messages")
    for name, role in filled.items():
        if role in MEDIA_ROLES:
            item.media += [(role, _source(each, folder)) for each in _listed(fields[name])]
    item.size += sum(_document_size(source) for _, source in item.media)
    item.given = Given(prompt, dict(item.metadata))

    named = template.columns(fields)
    if blank := [name for name in named.values() if roles[name] and name not in filled]:
        raise InputError(f"it has no {blank[0]!r}, which the prompt uses")
    item.columns = _as_json({place: _wording(name, fields[name]) for place, name in named.items()})
    if prompt is not None and "prompt" not in map(filled.get, named.values()):
        item.prompt = checks.string("prompt", prompt)
    if item.messages is not None and (item.prompt or item.media):
        raise InputError("it has messages, so its prompt and media must be within them")
    if item.messages is None and prompt is None and not item.media:
        # Beside a prompt or an image, a column of this name is metadata.
        name = next(filter(is_text_column, item.metadata), "")
        if name and not template.uses(name) and not _is_blank(fields[name]):
            item.prompt = checks.string(name, item.metadata.pop(name))
        elif not item.columns:
            # An error row's digest is of these very words.
            raise InputError("it has no prompt, image, file, video or messages")


def _wording(name: str, value: object) -> object:
    """A column of media stands in a prompt as its paths or URLs."""
    for each in _listed(value) if role_of(name) in MEDIA_ROLES else ():
        if not isinstance(each, str | os.PathLike) or str(each).startswith("data:"):
            raise InputError(f"the prompt names {name!r}, which holds a file and not its name")
    return value


def _listed(value: object) -> list[object]:
    return [*value] if isinstance(value, list | tuple) else [value]


def _is_blank(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or (isinstance(value, str) and not value.strip())


def _id(value: object) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | Integral | None):
        raise InputError(f"its id must be a string or an integer, not {reprlib.repr(value)}")
    return None if value is None else str(value)


def _source(value: object, folder: Path) -> object:
    if isinstance(value, str) and not is_url(value):
        return folder / os.path.expanduser(value)
    return folder / value if isinstance(value, os.PathLike) else value


def _document_size(source: object) -> int:
    """The suffix will do to tell a document, since this only decides how far to read ahead."""
    is_document = isinstance(source, Path) and source.suffix.lower() in (".pdf", ".tif", ".tiff")
    return os.path.getsize(str(source)) if is_document and os.path.isfile(str(source)) else 0


def _as_json(values: dict[Any, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values, default=str), parse_constant=lambda _: None))
