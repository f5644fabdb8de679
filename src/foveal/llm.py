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
from foveal.frontend import Frontend
from foveal.inputs import Message, PromptType
from foveal.lora_request import LoRARequest, checked
from foveal.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from foveal.pooling_params import PoolingParams
from foveal.progress import Progress
from foveal.prompts.chat import ChatOptions
from foveal.prompts.processor import Prompt
from foveal.removed import refusing_parameters
from foveal.requests.pooling import as_embedding
from foveal.sampling_params import SamplingParams
from foveal.serving.bulk import run_all
from foveal.serving.client import Submission
from foveal.serving.pools import Pool, pool_of_chat, pool_of_prompt
from foveal.serving.readings import Metric, Readings
from foveal.serving.scoring import Pairs
from foveal.utils import checks


class LLM(Frontend):
    """A loaded model. The keywords are the engine's options; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._readings = Readings(self._client, options.get("disable_log_stats"))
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
        self._client.builder.require_generation()
        listed, prepare = _listed(prompts), self._client.prompts.from_prompt
        work = [partial(prepare, each, mm_processor_kwargs, tokenization_kwargs) for each in listed]
        pools = map(pool_of_prompt, listed)
        return self._run(work, pools, sampling_params, lora_request, use_tqdm, priority)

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
        prepare, rest = self._client.prompts.from_chat, (mm_processor_kwargs, tokenization_kwargs)
        work = [partial(prepare, chat, options, *rest) for chat in listed]
        pools = map(pool_of_chat, listed)
        return self._run(work, pools, sampling_params, lora_request, use_tqdm, priority)

    @refusing_parameters
    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds one prompt or several, and returns their outputs in the same order."""
        listed, prepare = _listed(prompts), self._client.pooling_prompts(embeds=True).from_prompt
        work = [partial(prepare, each, mm_processor_kwargs, tokenization_kwargs) for each in listed]
        pools = map(pool_of_prompt, listed)
        return [*map(as_embedding, self._run(work, pools, pooling_params, lora_request, use_tqdm))]

    @refusing_parameters
    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document of `data_2` against the query in `data_1`, or against its own."""
        prompts = self._client.pooling_prompts(embeds=False)
        pairs = Pairs(prompts, data_1, data_2, tokenization_kwargs)
        work, params = pairs.prepares, pooling_params or PoolingParams()
        each = [pairs.pool] * len(work), [params] * len(work), [lora_request] * len(work)
        return pairs.scores(self._run(work, *each, use_tqdm))

    def get_metrics(self) -> list[Metric]:
        """The series of a server's /metrics. It needs `disable_log_stats=False`."""
        return self._readings()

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
        params: object,
        lora: object,
        use_tqdm: bool | Callable[..., Any],
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Each of `work` prepares a prompt. `params` and `lora` are for all, or list one each."""
        count, pooling = len(work), self._client.builder.pooling
        if params is None:
            params = PoolingParams() if pooling else self.get_default_sampling_params()
        if isinstance(params, SamplingParams | PoolingParams):
            params = [params] * count
        loras = lora if isinstance(lora, list | tuple) else [lora] * count
        columns = (
            _one_each("pooling_params" if pooling else "sampling_params", params, count),
            _one_each("priority", [0] * count if priority is None else priority, count),
            [*pools],
            [*map(checked, _one_each("lora_request", loras, count))],
        )
        submissions = [
            Submission(str(next(self._ids)), *fields) for fields in zip(work, *columns, strict=True)
        ]
        with self._lock, closing(Progress(count, use_tqdm)) as progress:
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
