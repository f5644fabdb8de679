"""Turns prompts and parameters into requests. None of it needs the engine's thread."""

import itertools
import random
import time
from dataclasses import replace
from typing import Any

from foveal.lora.request import LoRARequest
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.requests.adapters import Adapters
from foveal.requests.request import Arrival, Request
from foveal.requests.rules import Rules
from foveal.sampling_params import SamplingParams
from foveal.utils import checks


class RequestBuilder:
    def __init__(
        self,
        prompts: PromptProcessor,
        rules: Rules,
        sampling_defaults: dict[str, Any],
        max_tokens_cap: int | None,
        seed: int | None,
        adapters: Adapters,
    ) -> None:
        self.adapters = adapters
        self.prompts = prompts
        self.rules = rules
        self.sampling_defaults = sampling_defaults
        self.max_tokens_cap = max_tokens_cap
        self._seeds = random.Random(seed)
        self._arrivals = itertools.count()

    def arrival(self, params: SamplingParams, priority: int = 0) -> Arrival:
        """Called as a request comes in, so that no seed depends on how long preparing takes."""
        order = checks.integer("priority", priority), next(self._arrivals)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        return Arrival(order, seed, time.time())

    def request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival: Arrival,
        lora: LoRARequest | None = None,
    ) -> Request:
        adapter = self.adapters.find(lora)
        if adapter and adapter.changes_tower:  # Its embeddings are not those of the base.
            media = [replace(each, key=f"{each.key}+{adapter.key}") for each in prompt.media]
            prompt = replace(prompt, media=media)
        return Request(
            request_id, prompt, self.rules.checked(params), self.rules, arrival, lora, adapter
        )
