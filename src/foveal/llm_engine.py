"""An engine that a program feeds and steps by itself, in the shape of vLLM's `LLMEngine`."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from foveal.frontend import Frontend
from foveal.inputs import PromptType
from foveal.lora_request import LoRARequest, checked
from foveal.outputs import EmbeddingRequestOutput, RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.requests.pooling import PooledOutput, as_embedding
from foveal.sampling_params import SamplingParams
from foveal.serving.client import Stream, Submission
from foveal.serving.inbox import Event, Failure
from foveal.serving.pools import pool_of_prompt
from foveal.serving.readings import Metric, Readings
from foveal.utils import checks


class LLMEngine(Frontend):
    """As in vLLM, the model works on by itself, and `step` collects what it has done."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._readings = Readings(self._client, options.get("disable_log_stats", False))
        self._stream = Stream(self._client)
        self._events: list[Event] = []  # These have left the stream, and wait for `step`.

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> None:
        """Raises if the request is invalid."""
        client, name = self._client, checks.string("request_id", request_id)
        params = client.builder.checked(params)
        prompts = client.pooling_prompts(embeds=True) if client.builder.pooling else client.prompts
        prepare = partial(prompts.from_prompt, prompt, None, tokenization_kwargs)
        pool, lora = pool_of_prompt(prompt), checked(lora_request)
        submission = Submission(name, prepare, params, priority, pool, lora)
        if error := self._stream.add([submission]).exception():
            self._collect()
            self._events = [
                e for e in self._events if not (isinstance(e, Failure) and e.error is error)
            ]
            raise error

    def step(self) -> list[RequestOutput | EmbeddingRequestOutput]:
        """Waits for new outputs, unless no request is left. A request whose own work has failed
        ends with the reason `error`."""
        if self._stream.unfinished and not self._events:
            self._events.append(self._stream.take())
        self._collect()
        events, self._events = self._events, []
        return [*map(_reported, events)]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Each ends with the reason `abort`, in a later `step`. An unknown id is passed over."""
        for each in [request_ids] if isinstance(request_ids, str) else request_ids:
            self._client.abort(each)

    def get_num_unfinished_requests(self) -> int:
        return len(self._stream.unfinished.union(event.request_id for event in self._events))

    def has_unfinished_requests(self) -> bool:
        return bool(self._stream.unfinished or self._events)

    def get_metrics(self) -> list[Metric]:
        return self._readings()

    def reset_prefix_cache(self) -> None:
        self._client.reset_prefix_cache()

    def _collect(self) -> None:
        while not self._stream.events.empty():
            self._events.append(self._stream.take())


def _reported(event: Event) -> RequestOutput | EmbeddingRequestOutput:
    if isinstance(event, Failure):
        if not event.output:
            raise event.error
        event = event.output
    has_vector = isinstance(event, PooledOutput) and event.vector.size
    return as_embedding(event) if has_vector else event
