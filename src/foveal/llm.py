"""Offline inference, in the shape of vLLM's `LLM`."""

import itertools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from foveal.errors import InputError
from foveal.inputs import Message, PromptType
from foveal.lora.request import LoRARequest, checked
from foveal.options import EngineOptions
from foveal.outputs import RequestOutput
from foveal.progress import Progress
from foveal.prompts.chat import ChatOptions
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams
from foveal.serving.bulk import run_all
from foveal.serving.client import EngineClient, Submission
from foveal.serving.pools import Pool, pool_of_chat, pool_of_prompt
from foveal.utils import checks


class LLM:
    """A loaded model. The keywords are the engine's options; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._client = EngineClient(EngineOptions.from_keywords(model, **options))
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or several, and returns their outputs in the same order."""
        if isinstance(prompts, str | Mapping):
            listed: list[Any] = [prompts]
        else:
            listed = checks.items("prompts", prompts)
            if listed and isinstance(listed[0], numbers.Integral):
                listed = [listed]
        prepare = self._client.prompts.from_prompt
        work = [partial(prepare, p, mm_processor_kwargs, tokenization_kwargs) for p in listed]
        return self._run(
            work, map(pool_of_prompt, listed), sampling_params, priority, lora_request, use_tqdm
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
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
        prepare = self._client.prompts.from_chat
        work = [
            partial(prepare, m, options, mm_processor_kwargs, tokenization_kwargs) for m in listed
        ]
        return self._run(
            work, map(pool_of_chat, listed), sampling_params, priority, lora_request, use_tqdm
        )

    def get_tokenizer(self) -> Tokenizer:
        return self._client.prompts.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when no parameters are passed: the model's generation_config.json."""
        return SamplingParams(**self._client.builder.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Forgets all computed keys, values and image embeddings."""
        with self._lock:
            self._client.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        """Forgets all processed images and videos."""
        with self._lock:
            if media := self._client.prompts.media:
                media.loader.cache.clear()

    def _run(
        self,
        work: Sequence[Callable[[], Prompt]],
        pools: Iterable[Pool],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: Sequence[int] | None,
        lora_request: object,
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
        is_one = not isinstance(lora_request, list | tuple)
        asked = [lora_request] * len(work) if is_one else lora_request
        loras = map(checked, _one_each("lora_request", asked, len(work)))
        submissions = [
            Submission(str(next(self._ids)), *fields)
            for fields in zip(work, params, priorities, pools, loras, strict=True)
        ]
        with self._lock, closing(Progress(len(submissions), use_tqdm)) as progress:
            return run_all(self._client, submissions, progress.count)


def _one_each(name: str, values: object, prompts: int) -> list[Any]:
    listed = checks.items(name, values)
    if len(listed) != prompts:
        raise InputError(f"{name} has {len(listed)} entries for {prompts} prompts")
    return listed
