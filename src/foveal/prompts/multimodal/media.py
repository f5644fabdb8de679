"""Checks a prompt's media against the limits, and expands their placeholders."""

import re
import sys
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.models.processor import Item, Processor
from foveal.options import EngineOptions
from foveal.prompts.length import overflow
from foveal.prompts.modalities import AUDIO, MODALITIES, io_options
from foveal.prompts.modalities.base import BUDGET, SOUNDTRACKS, Modality, Source, Sources, Terms
from foveal.prompts.multimodal.items import ItemLoader
from foveal.prompts.multimodal.placeholders import AttendedItem, LoadedItem
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks

Queues = dict[str, deque[LoadedItem]]  # By modality.

LIMITS, DEFAULT_COUNT = "limit_mm_per_prompt", 999


class PromptMedia:
    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, width: int, options: EngineOptions
    ) -> None:
        self.processor = processor
        self.loader = ItemLoader(processor, width, options)
        self._tokenizer = tokenizer
        self._placeholders = processor.placeholders
        self._modality_of = {p.text: name for name, p in self._placeholders.items()}
        self._taken = _modalities_of(processor)
        self.slot_ids: dict[str, int] = {}
        self.limits: dict[str, int] = {}  # The most items that a prompt may have.
        self._hints: dict[str, dict[str, int]] = {}
        for name, modality in self._taken.items():
            self.limits[name], self._hints[name] = _read_limit(options, modality)
            slot = self._placeholders[name].slot
            if processor.cross_attends:
                self.limits[name] = min(self.limits[name], 1)
            elif (slot_id := tokenizer.added_token_id(slot)) is None:
                raise ModelError(f"the tokenizer lacks the model's {name} token, {slot}")
            else:
                self.slot_ids[name] = slot_id
        self._defaults = dict(options.mm_processor_kwargs or {})
        self._defaults |= io_options(options.media_io_kwargs)
        self._budget = _budget(self._defaults, options.max_image_tokens)
        self._soundtracks = self._takes_soundtracks(self._defaults, AUDIO.name in self.modalities)
        self._default_options = processor.options(self._defaults)

    @property
    def modalities(self) -> list[str]:
        return [name for name, count in self.limits.items() if count]

    def costliest(self) -> list[tuple[Item, int]]:
        """Returns the largest dummy item of each modality, and its tokens, for memory planning."""
        terms, items = Terms(self._default_options, self._budget), []
        for name in self.modalities:
            item = self._taken[name].dummy(self.processor, terms, self._hints[name])
            items.append((item, self.processor.slots(name, item)))
        return items

    def require_bounded(self, overrides: Mapping[str, Any]) -> None:
        """Refuses options that let an image or a frame take more tokens than the server's do."""
        listed = (key for each in MODALITIES.values() for key in each.listed_options)
        free = [BUDGET, SOUNDTRACKS, *listed]
        chosen = {k: v for k, v in self._chosen(overrides).items() if k not in free}
        options = self.processor.options(chosen)
        for modality in self._taken.values():
            asked = self._most_tokens(modality, options)
            if asked > (allowed := self._most_tokens(modality, self._default_options)):
                raise InputError(
                    f"mm_processor_kwargs let {modality.unit} take {asked} tokens, and the server "
                    f"allows {allowed}. It needs --trust-request-mm-kwargs for more"
                )

    def expand(
        self,
        body: str | list[int],
        sources: Sources,
        overrides: Mapping[str, Any],
        max_length: int,
        salt: str,
    ) -> tuple[str | list[int], list[LoadedItem]]:
        """Replaces each placeholder with its item's layout. Also returns the items, in order."""
        self._require_within_limits(sources)
        if not isinstance(body, str):
            return self._expand_ids(body, self._load(sources, overrides, max_length, salt))

        pieces = re.split(f"({'|'.join(map(re.escape, self._modality_of))})", body)
        order = [self._modality_of[placeholder] for placeholder in pieces[1::2]]
        self._require_one_each(order, sources)
        queues = self._load(sources, overrides, max_length, salt)
        slots = {placeholder.slot for placeholder in self._placeholders.values()}
        items = [
            queues[modality].popleft()._replace(typed_slots=sum(map(before.count, slots)))
            for modality, before in zip(order, pieces[::2], strict=False)
        ]
        pieces[1::2] = [loaded.layout for loaded in items]
        return "".join(pieces), items

    def attended(self, sources: Sources, overrides: Mapping[str, Any], salt: str) -> AttendedItem:
        """Loads an encoder-decoder's one item, which takes no room in the context."""
        [name] = self._taken
        if (count := len(sources.get(name, ()))) != 1:
            raise InputError(f"this model's prompt needs exactly one {name}, and has {count}")
        self._require_within_limits(sources)
        [loaded] = self._load(sources, overrides, sys.maxsize, salt)[name]
        rows = self.processor.slots(name, loaded.item)
        return AttendedItem(name, loaded.key, loaded.item, rows=rows)

    def _require_within_limits(self, sources: Sources) -> None:
        for name, most in self.limits.items():
            if (count := len(sources.get(name, ()))) > most:
                raise InputError(f"the prompt has {count} {name}(s), but {LIMITS} allows {most}")

    def _expand_ids(self, ids: list[int], queues: Queues) -> tuple[list[int], list[LoadedItem]]:
        """Expands a prompt of token ids, which has one placeholder per item or is expanded."""
        used = [m for m in queues if queues[m]] or [*queues][:1]
        is_one_token = all((p := self._placeholders[m]).text == p.slot for m in used)
        if not is_one_token and not any(queues.values()):
            return ids, []
        # If modalities share a slot token, it is credited to the one that has items.
        modality_of = {self.slot_ids[m]: m for m in sorted(queues, key=lambda m: bool(queues[m]))}
        order = [modality_of[id_] for id_ in ids if id_ in modality_of]
        if is_one_token and Counter(order) == Counter({m: len(q) for m, q in queues.items()}):
            items = [queues[modality].popleft() for modality in order]
            return self._spliced(ids, items), items
        slots = (modality_of[id_] for q in queues.values() for item in q for id_ in item.slot_ids)
        if Counter(order) == Counter(slots):
            return ids, _in_order_of_slots(order, queues)
        if is_one_token:
            self._require_one_each(order, queues)
        raise InputError(
            "this model's placeholder is not one token, so token ids must have the layouts "
            "of their images, or of their videos, in place already. Or give the prompt as text"
        )

    def _spliced(self, ids: list[int], items: Sequence[LoadedItem]) -> list[int]:
        layouts = (self._tokenizer.encode(loaded.layout, False) for loaded in items)
        spliced, placeholders = [], set(self.slot_ids.values())
        for place, id_ in enumerate(ids):
            tokens = next(layouts) if id_ in placeholders else [id_]
            # An expanded layout of one slot differs from a placeholder only by the tokens after it.
            spliced += [id_] if ids[place : place + len(tokens)] == tokens else tokens
        return spliced

    def _load(
        self, sources: Sources, overrides: Mapping[str, Any], max_length: int, salt: str
    ) -> Queues:
        chosen = self._chosen(overrides)
        budget = _budget(chosen, self._budget)
        soundtracks = self._takes_soundtracks(chosen, self._soundtracks)
        own = {name: _pop_lists(chosen, m, sources) for name, m in MODALITIES.items()}
        options = self.processor.options(chosen)

        def terms(name: str, number: int) -> Terms:
            extra = {key: values[number] for key, values in own[name].items()}
            used = self.processor.options(chosen | extra) if extra else options
            return Terms(used, budget, sources[name][number].is_low_detail, salt, soundtracks)

        # If the items might not fit, their headers are checked before the first is decoded.
        for name, modality in self._taken.items():
            listed, total = sources.get(name, ()), 0
            if len(listed) > 1 and len(listed) * self._most_tokens(modality, options) >= max_length:
                least_tokens = partial(modality.least_tokens, self.processor, self.loader.reach)
                for number, source in enumerate(listed):
                    with _blaming(name, number, source):
                        least = least_tokens(source, terms(name, number))
                        _require_room(modality, total, max_length, least)
                    total += least
        queues: Queues = {name: deque() for name in self._taken}
        total = 0
        for name, modality in self._taken.items():
            for number, source in enumerate(sources.get(name, ())):
                room = partial(_require_room, modality, total, max_length)
                with _blaming(name, number, source):
                    key, item = self.loader.load(modality, source, terms(name, number), room)
                    room(len(slots := self._slots_in(item)))
                layout = item.label.replace("{}", str(number)) + item.text
                queues[name].append(LoadedItem(name, key, item, layout, slots))
                total += len(slots)
        return queues

    def _slots_in(self, item: Item) -> list[int]:
        """A video with a soundtrack has the slots of two modalities."""
        ids = {self._placeholders[name].slot: id_ for name, id_ in self.slot_ids.items()}
        found = re.findall("|".join(map(re.escape, ids)), item.text) if ids else []
        return [ids[slot] for slot in found]

    def _takes_soundtracks(self, options: dict[str, Any], default: bool) -> bool:
        """Pops the option from the others, which are the family's."""
        if (given := options.pop(SOUNDTRACKS, None)) is None:
            return default
        if checks.boolean(SOUNDTRACKS, given) and AUDIO.name not in self.modalities:
            raise InputError(f"{SOUNDTRACKS} needs a model that takes audio")
        return bool(given)

    def _chosen(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Merges a request's options into the engine's."""
        groups = (each.linked_options for each in MODALITIES.values())
        replaced = [key for keys in groups if overrides.keys() & keys for key in keys]
        return {k: v for k, v in self._defaults.items() if k not in replaced} | dict(overrides)

    def _most_tokens(self, modality: Modality, options: Any) -> int:
        largest = modality.dummy(self.processor, Terms(options), modality.largest_unit)
        return self.processor.slots(modality.name, largest)

    def _require_one_each(
        self, order: Sequence[str], items: Mapping[str, Sequence[object]]
    ) -> None:
        for modality, placeholder in self._placeholders.items():
            found, given = order.count(modality), len(items.get(modality, ()))
            if found != given:
                raise InputError(
                    f"the prompt has {found} {placeholder.text} placeholder(s) "
                    f"for {given} {modality}(s); it needs exactly one for each"
                )


def _modalities_of(processor: Processor) -> dict[str, Modality]:
    """Those that it has placeholders for, in the order of the table."""
    for name in processor.placeholders:
        if name not in MODALITIES:
            raise ModelError(f"the processor has a placeholder for {name!r}, which is no modality")
        for method in MODALITIES[name].methods:
            if getattr(type(processor), method, None) is getattr(Processor, method, None):
                raise ModelError(f"the processor takes {name}s, so it needs the method {method}")
    return {name: each for name, each in MODALITIES.items() if name in processor.placeholders}


def _read_limit(options: EngineOptions, modality: Modality) -> tuple[int, dict[str, int]]:
    limits = checks.mapping(LIMITS, options.limit_mm_per_prompt, MODALITIES)
    limit, keys = limits.get(modality.name, {}), ["count", *modality.hints]
    given = checks.mapping(LIMITS, limit if isinstance(limit, Mapping) else {"count": limit}, keys)
    count = checks.integer(f"{LIMITS}'s count", given.pop("count", DEFAULT_COUNT), low=0)
    count = 0 if options.language_model_only else count
    return count, {key: checks.integer(f"{LIMITS}'s {key}", n, low=1) for key, n in given.items()}


def _pop_lists(options: dict[str, Any], modality: Modality, sources: Sources) -> dict[str, Any]:
    """Takes out the options that list a value for each item of this modality."""
    lists, name = {}, modality.name
    for key in modality.listed_options:
        if isinstance(options.get(key), list | tuple):
            lists[key] = values = options.pop(key)
            if len(values) != len(sources.get(name, ())):
                raise InputError(f"{key} must be one value, or one for each {name}, not {values}")
    return lists


def _require_room(modality: Modality, taken: int, max_length: int, tokens: int) -> None:
    if taken + tokens >= max_length:
        raise overflow(
            max_length,
            f"with this {modality.name}, the prompt's media take {taken + tokens} tokens, "
            f"but max_model_len is {max_length}. {modality.remedy}",
        )


def _blaming(modality: str, number: int, source: Source) -> AbstractContextManager[None]:
    return checks.naming(f"{modality} {number}" + (source.origin and f", {source.origin}"))


def _budget(options: dict[str, Any], most: int | None) -> int | None:
    """Pops max_image_tokens from the options. They can lower the limit `most`, but not raise it."""
    if (given := options.pop(BUDGET, None)) is None:
        return most
    tokens = checks.integer(BUDGET, given, low=1)
    return min(tokens, most or tokens)


def _in_order_of_slots(order: Sequence[str], queues: Queues) -> list[LoadedItem]:
    """Orders items by `order`, each slot's modality. Misfits go last, and `locate` refuses them."""
    items, dealt = [], 0
    while dealt < len(order) and queues[order[dealt]]:
        items.append(queues[order[dealt]].popleft())
        dealt += items[-1].slots
    return items + [loaded for queue in queues.values() for loaded in queue]
