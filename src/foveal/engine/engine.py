"""The loop. Each step schedules, runs, and reports."""

import itertools
import random
from typing import cast

from foveal import checks
from foveal.arrays import Floats
from foveal.engine.choice import Choice
from foveal.engine.request import Request
from foveal.engine.scheduler import Scheduler
from foveal.engine.sequence import Sequence
from foveal.engine.startup import start
from foveal.errors import InputError, ModelError
from foveal.options import EngineOptions
from foveal.outputs import RequestOutput
from foveal.prompts.placement import PlaceholderRange
from foveal.prompts.processor import Prompt
from foveal.runner.encoder import Encoder
from foveal.sampling_params import SamplingParams


class Engine:
    """Not thread-safe: one thread adds, aborts and steps."""

    def __init__(self, options: EngineOptions) -> None:
        parts = start(options)
        self.prompts = parts.prompts
        self.rules = parts.rules
        self.sampling_defaults = parts.sampling_defaults
        self.scheduler = Scheduler(parts.capacity)
        self._runner = parts.runner
        self._encoder = parts.encoder
        self._encoder_flops = parts.encoder_flops
        self._seeds = random.Random(options.seed)
        self._arrivals = itertools.count()
        self._requests: dict[str, Request] = {}
        self._owners: dict[Sequence, tuple[Request, Choice]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(
        self, request_id: str, prompt: Prompt, params: SamplingParams, priority: int = 0
    ) -> None:
        if request_id in self._requests:
            raise InputError(f"a request with the id {request_id!r} is running already")
        params = self.rules.checked(params)
        order = (checks.integer("priority", priority), next(self._arrivals))
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request = Request(request_id, prompt, params, self.rules, seed, order)
        self._requests[request_id] = request
        for choice in request.choices:
            self._owners[choice.sequence] = request, choice
            self.scheduler.add(choice.sequence)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Frees all that the request holds, and returns its last output. None if it has ended."""
        request = self._requests.pop(request_id, None)
        if request is None:
            return None
        for choice in request.choices:
            if not choice.finish_reason:
                request.abort(choice)
            self._retire(choice)
        self._drop_embeddings()
        return request.take_output()

    def step(self) -> list[RequestOutput]:
        """Does one budget of work. If it raises, no request is lost, and stepping can go on."""
        try:
            return self._step()
        except BaseException:
            # Blocks were published that may never have been written.
            self.scheduler.restart(self._owners)
            if self._encoder:
                self._encoder.clear()
            raise

    def embeddings(self, span: PlaceholderRange) -> Floats:
        """Of an image or video that has been encoded, for as long as the cache keeps them."""
        return cast(Encoder, self._encoder).outputs[span.key]

    def reset_prefix_cache(self) -> None:
        """Forgets the cached keys and values, and the cached image embeddings."""
        self.scheduler.pool.forget_contents()
        self.scheduler.images.drop_unpinned()
        self._drop_embeddings()

    def _step(self) -> list[RequestOutput]:
        batch = self.scheduler.schedule()
        self._encode_images()
        if not batch:
            return []
        encoded = self._encoder.outputs if self._encoder else {}
        owners = [self._owners[sequence] for sequence, _ in batch]
        chunks = [
            request.chunk(choice, count, encoded)
            for (request, choice), (_, count) in zip(owners, batch, strict=True)
        ]
        results = self._runner.run(chunks)
        self.scheduler.complete(batch)
        for (request, choice), chunk, result in zip(owners, chunks, results, strict=True):
            request.accept(choice, chunk, result)
            if choice.finish_reason:
                self._retire(choice)

        outputs = []
        for request in dict.fromkeys(request for request, _ in owners):
            if output := request.take_output():
                outputs.append(output)
                if output.finished:
                    del self._requests[request.id]
        return outputs

    def _encode_images(self) -> None:
        self._drop_embeddings()
        images = self.scheduler.images
        if self._encoder and images.pending:
            items = [(key, cast(PlaceholderRange, s).item) for key, s in images.pending.items()]
            for key in self._encoder.advance(items, self._encoder_flops):
                made, slots = len(self._encoder.outputs[key]), images.pending[key].num_embeddings
                if made != slots:
                    raise ModelError(
                        f"the model's encoder made {made} embeddings for {slots} slots"
                    )
                images.mark_encoded(key)

    def _drop_embeddings(self) -> None:
        if self._encoder:
            self._encoder.drop(self.scheduler.images.take_dropped())

    def _retire(self, choice: Choice) -> None:
        if self._owners.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
