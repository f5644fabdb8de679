"""Offline inference, in the shape of vLLM's `LLM`."""

import itertools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from foveal.errors import InputError
from foveal.inputs import Message, PromptType
from foveal.lora_request import LoRARequest, checked
from foveal.options import EngineOptions
from foveal.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from foveal.pooling_params import PoolingParams
from foveal.progress import Progress
from foveal.prompts.chat import ChatOptions
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams
from foveal.serving.bulk import run_all
from foveal.serving.calls import as_embedding, tokenization
from foveal.serving.client import EngineClient, Submission
from foveal.serving.pools import Pool, pool_of_chat, pool_of_prompt
from foveal.serving.readings import Metric, Readings
from foveal.serving.scoring import Pairs
from foveal.utils import checks

if TYPE_CHECKING:
    from foveal.engine_args import EngineArgs


class LLM:
    """A loaded model. The keywords are the engine's options; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._client = EngineClient(EngineOptions.from_keywords(model, **options))
        self._readings = Readings(self._client, options.get("disable_log_stats"))
        self._ids = itertools.count()
        self._lock = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> "LLM":
        return cls(**dict[str, Any](disable_log_stats=False) | vars(engine_args))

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
        self._client.builder.require_generation()
        listed, prepare = _listed(prompts), self._client.prompts.from_prompt
        work = [partial(prepare, prompt, mm_processor_kwargs) for prompt in listed]
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        pools = map(pool_of_prompt, listed)
        return self._run(work, pools, params, tokenization_kwargs, priority, lora_request, use_tqdm)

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
        self._client.builder.require_generation()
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
        work = [partial(prepare, chat, options, mm_processor_kwargs) for chat in listed]
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        pools = map(pool_of_chat, listed)
        return self._run(work, pools, params, tokenization_kwargs, priority, lora_request, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds one prompt or several, and returns their outputs in the same order."""
        listed, prepare = _listed(prompts), self._client.pooling_prompts(embeds=True).from_prompt
        work = [partial(prepare, prompt, mm_processor_kwargs) for prompt in listed]
        params = PoolingParams() if pooling_params is None else pooling_params
        kwargs = tokenization(
            PoolingParams(truncate_prompt_tokens=truncate_prompt_tokens), tokenization_kwargs
        )
        outputs = self._run(
            work, map(pool_of_prompt, listed), params, kwargs, None, lora_request, use_tqdm
        )
        return [*map(as_embedding, outputs)]

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document of `data_2` against the query in `data_1`, or against its own."""
        params = PoolingParams() if pooling_params is None else pooling_params
        kwargs = tokenization(
            PoolingParams(truncate_prompt_tokens=truncate_prompt_tokens), tokenization_kwargs
        )
        prompts = self._client.pooling_prompts(embeds=False)
        pairs = Pairs(prompts, data_1, data_2, tokenization(params, kwargs))
        submissions = [
            Submission(str(next(self._ids)), prepare, params, 0, pairs.pool, checked(lora_request))
            for prepare in pairs.prepares
        ]
        return pairs.scores(self._run_all(submissions, use_tqdm))

    def get_metrics(self) -> list[Metric]:
        """The series of a server's /metrics. It needs `disable_log_stats=False`."""
        return self._readings()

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
        work: Sequence[Callable[[Mapping[str, Any]], Prompt]],
        pools: Iterable[Pool],
        asked_params: object,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: Sequence[int] | None,
        lora_request: object,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        """Each of `work` prepares a prompt, from its keywords for the tokenizer."""
        if isinstance(asked_params, SamplingParams | PoolingParams):
            asked_params = [asked_params] * len(work)
        name = "pooling_params" if self._client.builder.pooling else "sampling_params"
        params = _one_each(name, asked_params, len(work))
        prepares = (
            partial(prepare, tokenization(own, tokenization_kwargs))
            for prepare, own in zip(work, params, strict=True)
        )
        priorities = _one_each(
            "priority", [0] * len(work) if priority is None else priority, len(work)
        )
        is_one = not isinstance(lora_request, list | tuple)
        asked = [lora_request] * len(work) if is_one else lora_request
        loras = map(checked, _one_each("lora_request", asked, len(work)))
        submissions = [
            Submission(str(next(self._ids)), *fields)
            for fields in zip(prepares, params, priorities, pools, loras, strict=True)
        ]
        return self._run_all(submissions, use_tqdm)

    def _run_all(
        self, submissions: list[Submission], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        with self._lock, closing(Progress(len(submissions), use_tqdm)) as progress:
            return run_all(self._client, submissions, progress.count)


def _listed(prompts: object) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = checks.items("prompts", prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _one_each(name: str, values: object, prompts: int) -> list[Any]:
    listed = checks.items(name, values)
    if len(listed) != prompts:
        raise InputError(f"{name} has {len(listed)} entries for {prompts} prompts")
    return listed
