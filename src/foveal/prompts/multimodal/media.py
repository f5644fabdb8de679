"""Checks a prompt's images and videos against the limits, and expands their placeholders."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.media.videos import SAMPLING_KEYS
from foveal.models.processor import Item, Processor
from foveal.options import EngineOptions
from foveal.prompts.length import overflow
from foveal.prompts.multimodal.budget import NAME as BUDGET
from foveal.prompts.multimodal.budget import Budget
from foveal.prompts.multimodal.items import ItemLoader, Terms
from foveal.prompts.multimodal.limits import DEFAULT_FRAME_SIZE, read_limit
from foveal.prompts.multimodal.placeholders import LoadedItem
from foveal.prompts.multimodal.sources import Source, Sources
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks

Queues = dict[str, deque[LoadedItem]]  # By modality.

LARGEST_FRAME = (8192, 8192)
REMEDIES = {
    "image": f"Send fewer images or pages, or lower {BUDGET}",
    "video": "Send a shorter video, or lower num_frames or fps in mm_processor_kwargs",
}


class PromptMedia:
    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, width: int, options: EngineOptions
    ) -> None:
        self.processor = processor
        self.loader = ItemLoader(processor, width, options)
        self._tokenizer = tokenizer
        self._placeholders = processor.placeholders
        self.slot_ids: dict[str, int] = {}
        for modality, placeholder in self._placeholders.items():
            if (slot_id := tokenizer.added_token_id(placeholder.slot)) is None:
                raise ModelError(
                    f"the tokenizer lacks the model's {modality} token, {placeholder.slot}"
                )
            self.slot_ids[modality] = slot_id
        self._modality_of = {p.text: modality for modality, p in self._placeholders.items()}
        self._defaults = dict(options.mm_processor_kwargs or {})
        self._defaults |= frame_options(options.media_io_kwargs)
        self._budget = _budget(self._defaults, options.max_image_tokens)
        self._limits = {m: read_limit(options.limit_mm_per_prompt, m) for m in self._placeholders}
        self._default_options = processor.options(self._defaults)

    @property
    def modalities(self) -> list[str]:
        return [modality for modality, limit in self._limits.items() if limit.count]

    @property
    def max_images(self) -> int:
        return self._limits["image"].count

    def costliest(self) -> list[tuple[Item, int]]:
        """Returns the largest dummy item of each modality, and its tokens, for memory planning."""
        items = {}
        for modality, limit in self._limits.items():
            if limit.count and modality == "image":
                fitted = self._budget.fit(self.processor, self._default_options, limit.size)
                items[modality] = self.processor.dummy(fitted, limit.size)
            elif limit.count:
                size = limit.size or DEFAULT_FRAME_SIZE
                items[modality] = self.processor.dummy_video(
                    self._default_options, size, limit.frames
                )
        return [(item, self.processor.slots(modality, item)) for modality, item in items.items()]

    def require_bounded(self, overrides: Mapping[str, Any]) -> None:
        """Refuses options that let an image or a frame take more tokens than the server's do."""
        chosen = {k: v for k, v in self._chosen(overrides).items() if k not in ("fps", BUDGET)}
        asked, allowed = map(
            self._most_tokens, (self.processor.options(chosen), self._default_options)
        )
        for modality, tokens in asked.items():
            if tokens > allowed[modality]:
                unit = "an image" if modality == "image" else "a video's frame"
                raise InputError(
                    f"mm_processor_kwargs let {unit} take {tokens} tokens, and the server allows "
                    f"{allowed[modality]}. It needs --trust-request-mm-kwargs for more"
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
        for modality, limit in self._limits.items():
            if (count := len(sources.get(modality, ()))) > limit.count:
                raise InputError(
                    f"the prompt has {count} {modality}(s), "
                    f"but limit_mm_per_prompt allows {limit.count}"
                )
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

    def _expand_ids(self, ids: list[int], queues: Queues) -> tuple[list[int], list[LoadedItem]]:
        """Expands a prompt of token ids, which has one placeholder per item or is expanded."""
        used = [m for m in queues if queues[m]] or ["image"]
        is_one_token = all((p := self._placeholders[m]).text == p.slot for m in used)
        if not is_one_token and not any(queues.values()):
            return ids, []
        # If modalities share a slot token, it is credited to the one that has items.
        modality_of = {self.slot_ids[m]: m for m in sorted(queues, key=lambda m: bool(queues[m]))}
        order = [modality_of[id_] for id_ in ids if id_ in modality_of]
        if is_one_token and Counter(order) == Counter({m: len(q) for m, q in queues.items()}):
            items = [queues[modality].popleft() for modality in order]
            return self._spliced(ids, items), items
        if Counter(order) == Counter({m: sum(i.slots for i in q) for m, q in queues.items()}):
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
        tokens = _budget(chosen, self._budget.tokens).tokens
        # qwen-vl-utils lists a rate for each video.
        rates = None
        if isinstance(chosen.get("fps"), list | tuple):
            rates = checks.items("fps", chosen.pop("fps"))
            if len(rates) != len(sources.get("video", ())):
                raise InputError(f"fps must be one rate, or one for each video, not {rates}")
        options = self.processor.options(chosen)
        queues: Queues = {modality: deque() for modality in self._placeholders}

        def terms(source: Source) -> Terms:
            return Terms(options, Budget(tokens, source.is_low_detail), salt)

        # If the images might not fit, their headers are checked before the first is decoded.
        images, total = sources.get("image", ()), 0
        if len(images) > 1 and len(images) * self._most_image_tokens(options) >= max_length:
            for number, source in enumerate(images):
                with _blaming("image", number, source):
                    least = self.loader.least_tokens(source, terms(source))
                    _require_room("image", total, max_length, least)
                total += least
        total = 0
        for modality, queue in queues.items():
            for number, source in enumerate(sources.get(modality, ())):
                if rates and modality == "video":
                    options = self.processor.options(chosen | {"fps": rates[number]})
                require_room = partial(_require_room, modality, total, max_length)
                with _blaming(modality, number, source):
                    key, item = self.loader.load(modality, source, terms(source), require_room)
                    require_room(slots := self.processor.slots(modality, item))
                layout = item.label.replace("{}", str(number)) + item.text
                queue.append(
                    LoadedItem(modality, key, item, layout, self.slot_ids[modality], slots)
                )
                total += slots
        return queues

    def _chosen(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Merges the options. A request's frame sampling replaces all of the engine's."""
        replaced = SAMPLING_KEYS if overrides.keys() & SAMPLING_KEYS else ()
        return {k: v for k, v in self._defaults.items() if k not in replaced} | dict(overrides)

    def _most_tokens(self, options: Any) -> dict[str, int]:
        most = {"image": self._most_image_tokens(options)}
        if "video" in self._placeholders:
            frame = self.processor.dummy_video(options, LARGEST_FRAME, 1)
            most["video"] = self.processor.slots("video", frame)
        return most

    def _most_image_tokens(self, options: Any) -> int:
        return self.processor.slots("image", self.processor.dummy(options, None))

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


def frame_options(media_io_kwargs: object) -> dict[str, Any]:
    """Turns vLLM's `media_io_kwargs` into processor options. In vLLM, -1 means no limit."""
    video = checks.mapping("media_io_kwargs", media_io_kwargs, ["video"]).get("video")
    given = checks.mapping("media_io_kwargs.video", video, ("num_frames", "fps"))
    limits = {key: value for key, value in given.items() if value != -1}
    return {"do_sample_frames": False} if given and not limits else limits


def _require_room(modality: str, taken: int, max_length: int, tokens: int) -> None:
    if taken + tokens >= max_length:
        raise overflow(
            max_length,
            f"with this {modality}, the prompt's media take {taken + tokens} tokens, "
            f"but max_model_len is {max_length}. {REMEDIES[modality]}",
        )


@contextmanager
def _blaming(modality: str, number: int, source: Source) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        origin = f", {source.origin}" if source.origin else ""
        raise InputError(f"{modality} {number}{origin}: {error}") from error


def _budget(options: dict[str, Any], most: int | None) -> Budget:
    """Pops max_image_tokens from the options. They can lower the limit `most`, but not raise it."""
    if (given := options.pop(BUDGET, None)) is None:
        return Budget(most)
    tokens = checks.integer(BUDGET, given, low=1)
    return Budget(min(tokens, most or tokens))


def _in_order_of_slots(order: Sequence[str], queues: Queues) -> list[LoadedItem]:
    """Orders items by `order`, each slot's modality. Misfits go last, and `locate` refuses them."""
    items, dealt = [], 0
    while dealt < len(order) and queues[order[dealt]]:
        items.append(queues[order[dealt]].popleft())
        dealt += items[-1].slots
    return items + [loaded for queue in queues.values() for loaded in queue]
