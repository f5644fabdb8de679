"""Offline inference, in the shape of vLLM's `LLM`."""

import itertools
import logging
import numbers
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from foveal.engine.engine import Engine, open_engines
from foveal.errors import InputError, StepError
from foveal.inputs import Message, PromptType
from foveal.options import EngineOptions
from foveal.outputs import RequestOutput
from foveal.progress import Progress
from foveal.prompts.chat import ChatOptions
from foveal.prompts.multimodal.items import MAX_HELD_BYTES
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.serving.fleet import Fleet
from foveal.utils import checks

logger = logging.getLogger("foveal")


@dataclass
class _Entry:
    id: str
    prepare: Callable[[], Prompt]
    params: SamplingParams
    priority: int
    prompt: Prompt | None = None
    media_bytes: int = 0


class LLM:
    """A loaded model. The keywords are the engine's options; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        engines = open_engines(EngineOptions.from_keywords(model, **options))
        self._engine: Engine | Fleet = Fleet(engines) if len(engines) > 1 else engines[0]
        # The other prompts wait here, for whichever replica is free first.
        self._window = 2 * sum(engine.max_running for engine in engines)
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or several, and returns their outputs in the same order."""
        checks.one_of("lora_request", lora_request, [None])
        if isinstance(prompts, str | Mapping):
            listed: list[Any] = [prompts]
        else:
            listed = checks.items("prompts", prompts)
            if listed and isinstance(listed[0], numbers.Integral):
                listed = [listed]
        prepare = self._engine.prompts.from_prompt
        work = [partial(prepare, p, mm_processor_kwargs, tokenization_kwargs) for p in listed]
        return self._run(work, sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, and returns their outputs in the same order."""
        checks.one_of("lora_request", lora_request, [None])
        listed = checks.items("messages", messages)
        if listed and not isinstance(listed[0], list | tuple):
            listed = [listed]
        options = ChatOptions(
            chat_template,
            chat_template_content_format,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        )
        prepare = self._engine.prompts.from_chat
        work = [
            partial(prepare, m, options, mm_processor_kwargs, tokenization_kwargs) for m in listed
        ]
        return self._run(work, sampling_params, priority, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.prompts.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when no parameters are passed: the model's generation_config.json."""
        return SamplingParams(**self._engine.builder.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Forgets all computed keys, values and image embeddings."""
        with self._lock:
            self._engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        """Forgets all processed images and videos."""
        with self._lock:
            if media := self._engine.prompts.media:
                media.loader.cache.clear()

    def _run(
        self,
        work: Sequence[Callable[[], Prompt]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: Sequence[int] | None,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        if isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params] * len(work)
        params = _one_each("sampling_params", sampling_params, len(work))
        priorities = _one_each(
            "priority", [0] * len(work) if priority is None else priority, len(work)
        )
        entries = [
            _Entry(str(next(self._ids)), *fields)
            for fields in zip(work, params, priorities, strict=True)
        ]
        with self._lock:
            self._check(entries)
            try:
                with closing(Progress(len(entries), use_tqdm)) as progress:
                    outputs = self._finish(entries, progress)
            finally:
                for entry in entries:
                    self._engine.abort(entry.id)
        return [outputs[entry.id] for entry in entries]

    def _check(self, entries: Sequence[_Entry]) -> None:
        """Finds any invalid input before the model has spent time on the others."""
        held, rules = 0, self._engine.builder.rules
        for number, entry in enumerate(entries):
            try:
                params = rules.checked(entry.params)
                entry.priority = checks.integer("priority", entry.priority)
                prompt = entry.prepare()
                rules.matcher(params, prompt)
            except InputError as error:
                if len(entries) == 1:
                    raise
                raise InputError(f"prompt {number}: {error}") from error
            entry.params = replace(params, output_kind=RequestOutputKind.FINAL_ONLY)
            entry.media_bytes = prompt.media_bytes
            held += entry.media_bytes
            # Later ones are processed again in their turn.
            if held <= MAX_HELD_BYTES or not prompt.media:
                entry.prompt = prompt

    def _finish(self, entries: Sequence[_Entry], progress: Progress) -> dict[str, RequestOutput]:
        queue = deque(sorted(entries, key=lambda entry: entry.priority))
        sizes = {entry.id: entry.media_bytes for entry in entries}
        outputs: dict[str, RequestOutput] = {}
        held = 0
        while queue or self._engine.busy:
            while (
                queue
                and held <= MAX_HELD_BYTES
                and len(entries) - len(queue) - len(outputs) < self._window
            ):
                entry = queue.popleft()
                prompt, entry.prompt = entry.prompt or entry.prepare(), None
                self._engine.add(entry.id, prompt, entry.params, entry.priority)
                held += entry.media_bytes
            for output in self._step(is_alone=len(entries) == 1):
                outputs[output.request_id] = output
                held -= sizes[output.request_id]
                progress.count(output)
        return outputs

    def _step(self, is_alone: bool) -> list[RequestOutput]:
        """A prompt that fails ends with the reason `error`, or raises if there is no other."""
        try:
            return self._engine.step()
        except StepError as error:
            failure, cause = error, error.__cause__ or error
        if is_alone:
            raise cause
        logger.error("%s", failure, exc_info=cause)
        ended = (self._engine.abort(request_id, "error") for request_id in failure.request_ids)
        return [output for output in ended if output]


def _one_each(name: str, values: object, prompts: int) -> list[Any]:
    listed = checks.items(name, values)
    if len(listed) != prompts:
        raise InputError(f"{name} has {len(listed)} entries for {prompts} prompts")
    return listed
