"""An engine for programs of asyncio, in the shape of vLLM's `AsyncLLM`."""

import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from foveal.errors import EngineError
from foveal.frontend import Frontend
from foveal.inputs import Message, PromptType
from foveal.lora_request import LoRARequest, checked
from foveal.outputs import EmbeddingRequestOutput, RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompts.chat import ChatOptions
from foveal.prompts.processor import Prompt
from foveal.requests.builder import Params
from foveal.requests.pooling import as_embedding
from foveal.sampling_params import SamplingParams
from foveal.serving.client import Submission
from foveal.serving.coroutines import running
from foveal.serving.pools import Pool, pool_of_chat, pool_of_prompt
from foveal.utils import checks


class AsyncLLM(Frontend):
    """A loaded model, stepped by a thread of its own. The keywords are those of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        # `AsyncEngineArgs` has this field, but this class logs no request.
        checks.one_of("enable_log_requests", options.pop("enable_log_requests", False), [False])
        super().__init__(model, **options)

    @property
    def is_running(self) -> bool:
        """Whether any replica is alive. One that has only stalled may still recover."""
        return not all(loop.death for loop in self._client.replicas.loops)

    @property
    def errored(self) -> bool:
        return not self.is_running

    is_stopped = errored

    @property
    def dead_error(self) -> EngineError:
        """The error to raise once it has `errored`."""
        return EngineError(self._client.replicas.loops[0].death or "the engine has stopped")

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `output_kind` asks. Closing or cancelling it frees the request."""
        prepare = partial(self._client.prompts.from_prompt, prompt, None, tokenization_kwargs)
        pool = pool_of_prompt(prompt)
        return self._run(prepare, pool, sampling_params, request_id, priority, lora_request)

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for one conversation."""
        options = ChatOptions(
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            template_kwargs=chat_template_kwargs,
        )
        prompts, pool = self._client.prompts, pool_of_chat(messages)
        prepare = partial(
            prompts.from_chat, messages, options, mm_processor_kwargs, tokenization_kwargs
        )
        return self._run(prepare, pool, sampling_params, request_id, priority, lora_request)

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[EmbeddingRequestOutput, None]:
        """Yields the prompt's embedding, once."""
        params = PoolingParams() if pooling_params is None else pooling_params
        prompts, pool = self._client.pooling_prompts(embeds=True), pool_of_prompt(prompt)
        prepare = partial(prompts.from_prompt, prompt, None, tokenization_kwargs)
        outputs = self._run(prepare, pool, params, request_id, priority, lora_request)
        yield as_embedding([output async for output in outputs][-1])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends the request with the finish reason `abort`. An unknown id is passed over."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            self._client.abort(each)

    async def check_health(self) -> None:
        """Raises EngineError if the engine has stopped."""
        self._client.check_health()

    async def reset_prefix_cache(self) -> None:
        """Takes effect before any later request."""
        self._client.reset_prefix_cache()

    def shutdown(self) -> None:
        """Stops after the current step. Unfinished streams raise EngineError."""
        self._client.stop()

    async def _run(
        self,
        prepare: Callable[[], Prompt],
        pool: Pool,
        params: Params | None,
        request_id: str | None,
        priority: int,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        builder, lora = self._client.builder, checked(lora)
        if params is None:
            params = SamplingParams(**builder.sampling_defaults)
        name = uuid.uuid4().hex if request_id is None else checks.string("request_id", request_id)
        submission = Submission(name, prepare, builder.checked(params), priority, pool, lora)
        async with running(self._client, [submission]) as outputs:
            async for output in outputs:
                yield output


AsyncLLMEngine = AsyncLLM
