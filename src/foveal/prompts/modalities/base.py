"""What shared code asks of a modality."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from foveal.errors import InputError
from foveal.media.limits import Stall
from foveal.media.resizing import Size
from foveal.media.urls import Reach, read_url
from foveal.utils import checks
from foveal.utils.arrays import Array

if TYPE_CHECKING:  # A client of a server reads files too, and should not load the models' code.
    from foveal.models.processor import Item, Processor

BUDGET, SOUNDTRACKS = "max_image_tokens", "use_audio_in_video"
Room: TypeAlias = Callable[[int], None]  # It raises unless an item of so many tokens fits.


@dataclass(frozen=True)
class Source:
    """An unread item, or its embeddings. With neither, `uuid` names a cached item."""

    data: object = None
    # A string in a message is a URL and never a path, so that a message cannot read local files.
    strings_are_urls: bool = False
    embeddings: Array | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    uuid: str | None = None
    is_low_detail: bool = False
    origin: str = ""  # Errors add this to the item's number, as in "page 2 of the file".

    def labelled(self, uuid: object, detail: object = None) -> Source:
        checks.one_of("detail", detail, (None, "auto", "low", "high", "original"))
        name = None if uuid is None else checks.string("a uuid", uuid)
        return replace(self, uuid=name, is_low_detail=detail == "low")


Sources: TypeAlias = dict[str, list[Source]]  # By modality, in the prompt's order.


class Terms(NamedTuple):
    """Everything that a cache key covers, apart from the item's content."""

    options: Any
    budget: int | None = None  # The most tokens that an image may take.
    is_low_detail: bool = False  # This is best effort: a family goes as low as it can.
    salt: str = ""
    takes_soundtracks: bool = False

    def require_budget(self, tokens: int) -> None:
        if self.budget and tokens > self.budget:
            raise InputError(f"it takes at least {tokens} tokens, but {BUDGET} is {self.budget}")


class Decoded(NamedTuple):
    digest: bytes  # Of the content.
    options: Any  # Those that `process` uses.
    process: Callable[[], Item]  # It is called unless the item is cached.


class Modality(ABC):
    """One kind of input beside text. Any thread may call these methods."""

    name: str  # Its key in `multi_modal_data`, in limits, and in a processor's `placeholders`.
    parts: Mapping[str, str]  # The types of chat part that carry it, with the key of the content.
    fields: tuple[str, ...] = ()  # The keys that it reads in a part, beyond those of every part.
    methods: tuple[str, ...]  # What a family's processor must have to take it.
    pool: str  # The threads that prepare a request which has one.
    stall: Stall  # How long the server behind its URL may be silent.
    remedy: str  # What to do if it does not fit in the context.
    hints: tuple[str, ...] = ()  # The keys of its `limit_mm_per_prompt`, beside `count`.
    unit: str  # The piece whose tokens a request's options may not raise, such as a frame,
    largest_unit: Mapping[str, int] = {}  # and the hints that make the largest one.
    linked_options: tuple[str, ...] = ()  # A request that sets one replaces all of the engine's.
    # These say how much of an item is used, and may be lists with a value for each item.
    listed_options: tuple[str, ...] = ()
    settings_files: tuple[str, ...] = ()  # A checkpoint's files that only this modality needs.

    @property
    def plural(self) -> str:
        return f"{self.name}s"

    def from_data(self, data: Any) -> list[Source]:
        """Lists the items in an entry of `multi_modal_data`."""
        return [*map(Source, data if isinstance(data, list) else [data])]

    def from_part(self, part: Mapping[str, Any]) -> list[Source]:
        """Lists the items in a chat's part."""
        value = part.get(self.parts[part["type"]], part.get("url"))
        detail = part.get("detail")
        if isinstance(value, Mapping):
            detail, value = value.get("detail", detail), value.get("url")
        return [Source(value, strings_are_urls=True).labelled(part.get("uuid"), detail)]

    def recognizes(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is one of its own."""
        return False

    def read_file(self, data: bytes, name: str) -> tuple[dict[str, Any], str]:
        """Checks the start of a file. Returns a part for it, and a notice of what is left out."""
        return {"type": self.name, self.name: data}, ""

    def io_options(self, given: object) -> dict[str, Any]:
        """Turns its entry of `media_io_kwargs` into processor options."""
        return checks.mapping(f"media_io_kwargs.{self.name}", given, ())

    def fetched(self, data: object, reach: Reach) -> object:
        """Replaces every URL with its bytes."""
        return read_url(data, reach, self.stall) if isinstance(data, str) else data

    def least_tokens(self, processor: Processor, reach: Reach, source: Source, terms: Terms) -> int:
        """Bounds an item's tokens from below, without decoding it."""
        return 0

    def queue(self, data: object) -> tuple[str, object]:
        """The queue in which it waits to be decoded, and the document that it is a page of."""
        return self.name, None

    @abstractmethod
    def decode(self, data: object, processor: Processor, terms: Terms, room: Room) -> Decoded:
        """Should call `room` before any costly work."""

    @abstractmethod
    def dummy(self, processor: Processor, terms: Terms, hints: Mapping[str, int]) -> Item:
        """Makes a cheap blank item that is as large as the hints say. Memory is planned for it."""

    @staticmethod
    def hinted_size(hints: Mapping[str, int]) -> Size | None:
        if ("width" in hints) != ("height" in hints):
            raise InputError("limit_mm_per_prompt needs both width and height, or neither")
        return (hints["width"], hints["height"]) if "width" in hints else None
