"""Replicas that one thread drives as if they were one engine."""

import queue
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from foveal.engine.engine import Engine
from foveal.errors import StepError
from foveal.outputs import FinishReason, RequestOutput
from foveal.prompts.processor import Prompt
from foveal.requests.request import Request
from foveal.sampling_params import SamplingParams
from foveal.serving.loop import News, Reader
from foveal.serving.replicas import Replicas


class Fleet:
    """For requests that report only their end. Those of a replica that stops start again."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.builder, self.prompts = engines[0].builder, engines[0].prompts
        self.replicas = Replicas(engines)
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._requests: dict[str, tuple[Callable[[], Request], Engine]] = {}
        weakref.finalize(self, self.replicas.stop)

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, request_id: str, prompt: Prompt, params: SamplingParams, priority: int) -> None:
        self._submit(partial(self.builder.request, request_id, prompt, params, priority))

    def abort(self, request_id: str, reason: FinishReason = "abort") -> RequestOutput | None:
        if request_id not in self._requests:
            return None
        self.replicas.abort(request_id)
        request = self._requests.pop(request_id)[0]()
        for choice in request.choices:
            request.abort(choice, reason)
        return request.take_output()

    def step(self) -> list[RequestOutput]:
        news = self._news.get()
        if not isinstance(news, StepError):
            return [news] if self._requests.pop(news.request_id, None) else []
        if request := self._requests.get(news.request_ids[0]):
            make, engine = request
            if not engine.executor.failure:
                raise news
            self._submit(make)
        return []

    def reset_prefix_cache(self) -> None:
        self.replicas.reset_prefix_cache()

    def _submit(self, make: Callable[[], Request]) -> None:
        request = make()
        self._requests[request.id] = make, self.replicas.submit(request, Reader(None, self._news))
