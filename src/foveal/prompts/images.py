"""A prompt's images: their limits, their processing, and their places among the tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal import checks
from foveal.errors import InputError, ModelError
from foveal.models.base import ImageProcessor, Item
from foveal.options import EngineOptions
from foveal.prompts.items import ItemLoader
from foveal.prompts.sources import Source
from foveal.prompts.tokenizer import Tokenizer

DEFAULT_LIMIT = 999

KeyedItem = tuple[str, Item]


@dataclass(frozen=True, eq=False)
class PlaceholderRange:
    """An image's tokens, from the first that takes an embedding to the last."""

    key: str
    item: Item
    start: int
    is_embedding: NDArray[np.bool_]  # The other tokens in the range, such as row breaks, are text.

    @property
    def end(self) -> int:
        return self.start + len(self.is_embedding)

    @cached_property
    def num_embeddings(self) -> int:
        return int(self.is_embedding.sum())


class PromptImages:
    def __init__(
        self, processor: ImageProcessor, tokenizer: Tokenizer, width: int, options: EngineOptions
    ) -> None:
        self.placeholder = processor.placeholder
        self.loader = ItemLoader(processor, width, options)
        self._processor = processor
        self._tokenizer = tokenizer
        self._placeholder_id = tokenizer.convert_tokens_to_ids(self.placeholder)
        if not tokenizer.is_added(self._placeholder_id):
            raise ModelError(f"the tokenizer lacks the model's image token, {self.placeholder}")
        self._defaults = dict(options.mm_processor_kwargs or {})
        self._limit, size = _read_limit(options.limit_mm_per_prompt)
        dummy = processor.dummy(processor.options(self._defaults), size)
        # What memory is sized for.
        self.costliest = dummy if self._limit else None

    def slots(self, item: Item) -> int:
        return item.text.count(self.placeholder)

    def expand(
        self,
        body: str | list[int],
        sources: Sequence[Source],
        overrides: Mapping[str, Any],
        max_length: int,
    ) -> tuple[str | list[int], list[KeyedItem]]:
        """Puts each image's layout in the place of its placeholder."""
        if len(sources) > self._limit:
            raise InputError(
                f"the prompt has {len(sources)} image(s), "
                f"but limit_mm_per_prompt allows {self._limit}"
            )
        if isinstance(body, str):
            first, *rest = body.split(self.placeholder)
            if len(rest) != len(sources):
                raise self._mismatch(len(rest), len(sources))
            items = self._load(sources, overrides, max_length)
            pairs = zip(items, rest, strict=True)
            return first + "".join(item.text + after for (_, item), after in pairs), items

        items = self._load(sources, overrides, max_length)
        found = body.count(self._placeholder_id)
        if found == len(items):
            layouts = (self._tokenizer.encode(item.text, False) for _, item in items)
            pieces = (next(layouts) if id_ == self._placeholder_id else [id_] for id_ in body)
            return [id_ for piece in pieces for id_ in piece], items
        if found == sum(self.slots(item) for _, item in items):  # Expanded already.
            return body, items
        raise self._mismatch(found, len(items))

    def locate(self, ids: list[int], items: Sequence[KeyedItem]) -> list[PlaceholderRange]:
        """Deals out the placeholder tokens of an expanded prompt to the images, in order."""
        is_embedding = np.array(ids) == self._placeholder_id
        positions = np.flatnonzero(is_embedding)
        if len(positions) != sum(self.slots(item) for _, item in items):
            raise InputError(f"the tokenizer does not keep {self.placeholder} as one token")
        ranges = []
        for key, item in items:
            own, positions = np.split(positions, [self.slots(item)])
            mask = is_embedding[own[0] : own[-1] + 1]
            # With the count in the key, a uuid reused for another image cannot misfit its range.
            ranges.append(PlaceholderRange(f"{key}:{len(own)}", item, int(own[0]), mask))
        return ranges

    def _load(
        self, sources: Sequence[Source], overrides: Mapping[str, Any], max_length: int
    ) -> list[KeyedItem]:
        options = self._processor.options(self._defaults | dict(overrides))
        items, slots = [], 0
        for number, source in enumerate(sources):
            try:
                items.append(self.loader.load(source, options))
            except InputError as error:
                raise InputError(f"image {number}: {error}") from error
            slots += self.slots(items[-1][1])
            if slots >= max_length:
                raise InputError(
                    f"the prompt's first {number + 1} image(s) take {slots} tokens, "
                    f"but max_model_len is {max_length}"
                )
        return items

    def _mismatch(self, placeholders: int, images: int) -> InputError:
        return InputError(
            f"the prompt has {placeholders} {self.placeholder} placeholder(s) "
            f"for {images} image(s); it needs exactly one for each"
        )


def _read_limit(limits: object) -> tuple[int, tuple[int, int] | None]:
    """How many images a prompt may have, and the size to plan memory for, if one is given."""
    name = "limit_mm_per_prompt"
    # No model takes the other two, so every limit on them holds.
    limit = checks.mapping(name, limits, ("image", "video", "audio")).get("image", {})
    if not isinstance(limit, Mapping):
        limit = {"count": limit}
    given = checks.mapping(name, limit, ("count", "width", "height"))
    count = checks.integer(f"{name}'s count", given.pop("count", DEFAULT_LIMIT), low=0)
    if not given:
        return count, None
    width, height = (checks.integer(f"{name}'s {k}", given.get(k), 1) for k in ("width", "height"))
    return count, (width, height)
