"""What the scheduler knows about one choice of one request."""

import hashlib
from array import array
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Protocol

from foveal.backends.ops import BLOCK_TOKENS


class MediaRange(Protocol):
    """Tokens that cannot be computed until an image is encoded."""

    @property
    def key(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def num_embeddings(self) -> int: ...

    def run_across(self, cut: int) -> range:
        """The run of embeddings that a cut before this token would split. It is empty if none."""


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # The prompt, then the output.
    media: Items[MediaRange] = ()
    salt: str = ""
    order: tuple[int, ...] = (0,)  # Its priority, and then its arrival. Lower goes first.
    reads_cache: bool = True
    adapter: str = ""
    is_whole: bool = False  # An encoder's tokens all see each other, so they go into one step.
    client: int = 0  # Who waits for it. Clients of one priority take turns.

    num_computed: int = 0  # Tokens whose keys and values are in its blocks.
    num_cached: int = 0  # Those of them that came from the prefix cache.
    tables: list["array[int]"] = field(default_factory=list)  # Its blocks, by group of layers.
    pinned: set[MediaRange] = field(default_factory=set)
    cross_table: "array[int]" = field(default_factory=lambda: array("i"))  # Its encoder's keys.
    shares_cross: bool = False  # Whether those came from the prefix cache.
    # For recurrent layers: the slot of its state, and those that this step saves, by their lengths.
    state: int = 0
    saves: dict[int, int] = field(default_factory=dict)
    snapshots: set[int] = field(default_factory=set)  # The lengths whose states are worth caching.
    latest_snapshot: bytes = b""  # The hash of the one other state that it has left in the cache.
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return self.order[0]

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        """Whether one token is pending, and it is no image's."""
        done = self.num_computed
        return len(self.token_ids) == done + 1 and not (self.media and self.media[-1].end > done)

    def block_hash(self, index: int) -> bytes:
        """Identifies a full block by all that its keys and values depend on."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * BLOCK_TOKENS
            end = start + BLOCK_TOKENS
            # Placeholder ids are the same for every image, so the images count too.
            images = [(s.key, s.start) for s in self.media if s.start < end and start < s.end]
            before = self._hashes[-1] if self._hashes else (self.salt, self.adapter)
            digest = hashlib.blake2b(ascii((before, images)).encode(), digest_size=20)
            digest.update(array("i", self.token_ids[start:end]))
            self._hashes.append(digest.digest())
        return self._hashes[index]
