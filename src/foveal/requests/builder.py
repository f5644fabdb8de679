"""Turns prompts and parameters into requests. None of it needs the engine's thread."""

import itertools
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias, TypeVar, cast

from foveal.errors import InputError, ModelError
from foveal.lora_request import LoRARequest
from foveal.pooling_params import PoolingParams
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.requests.generation import GenerationRequest
from foveal.requests.pooling import PoolingRequest, PoolingRules
from foveal.requests.request import Arrival, Request
from foveal.requests.rules import Rules
from foveal.sampling_params import SamplingParams
from foveal.utils import checks
from foveal.weights.adapter import Adapter, LayerShape, version_of
from foveal.worker.model_spec import ModelSpec

Params: TypeAlias = SamplingParams | PoolingParams
P = TypeVar("P", bound=Params)

KNOWN_ADAPTERS = 256  # Only their headers are kept.


class Adapters:
    """Finds and checks the adapter that a request asks for."""

    def __init__(
        self,
        shapes: Mapping[str, LayerShape | None] | None,
        locate: Callable[[str], Path],
        default: Path | None,
    ) -> None:
        """`shapes` is None unless LoRA is enabled. `default` was named as the model."""
        self._locate, self._default = locate, default
        self.is_enabled = shapes is not None
        self._opened = lru_cache(KNOWN_ADAPTERS)(lambda path, _: Adapter.open(path, shapes or {}))
        if default:
            self._opened(default, version_of(default))

    def find(self, asked: LoRARequest | None) -> Adapter | None:
        if asked and not self.is_enabled:
            raise InputError("an adapter needs an engine that was started with enable_lora")
        try:
            folder = self._locate(asked.lora_path) if asked else self._default
            return self._opened(folder, version_of(folder)) if folder else None
        except ModelError as error:
            raise InputError(str(error)) from error


class RequestBuilder:
    def __init__(
        self,
        spec: ModelSpec,
        prompts: PromptProcessor,
        rules: Rules,
        adapters: Adapters,
        pooling: PoolingRules | None,
    ) -> None:
        self.prompts, self.rules, self.adapters, self.pooling = prompts, rules, adapters, pooling
        options, self.ocr_recipe = spec.options, spec.recipe
        self.speech = spec.processor.speech if spec.processor else None
        self.sampling_defaults = dict(spec.sampling_defaults)
        keeps_tokens = self.ocr_recipe and self.ocr_recipe.keeps_special_tokens
        if not options.skip_special_tokens and (
            keeps_tokens or options.skip_special_tokens is False
        ):
            self.sampling_defaults["skip_special_tokens"] = False
        # As in vLLM, a server holds requests to its operator's limit, but not to the model's.
        is_own_file = options.generation_config not in ("auto", "vllm")
        is_own = is_own_file or "max_new_tokens" in (options.override_generation_config or {})
        self.max_tokens_cap = self.sampling_defaults.get("max_tokens") if is_own else None
        self._has_priorities = options.scheduling_policy == "priority"
        self._seeds = random.Random(options.seed)
        self._arrivals = itertools.count()

    def require_generation(self) -> None:
        if self.pooling:
            does = "scores pairs of texts" if self.pooling.pooling.is_cross_encoder else "embeds"
            remedy = (
                "" if self.pooling.is_encoder else ". For that, start it with runner='generate'"
            )
            raise InputError(f"this model {does}, and generates no text{remedy}")

    def require_pooling(self) -> PoolingRules:
        if not self.pooling:
            raise InputError(
                "this model generates text. To embed with it, start it with runner='pooling'"
            )
        return self.pooling

    def checked(self, params: P) -> P:
        """Returns a checked copy of parameters, which must be of the kind that the model takes."""
        if isinstance(params, PoolingParams):
            return cast(P, self.require_pooling().checked(params))
        self.require_generation()
        return cast(P, self.rules.checked(params))

    def arrival(self, params: Params, priority: int = 0, client: int = 0) -> Arrival:
        """Called as a request comes in, so that no seed depends on how long preparing takes."""
        order = checks.integer("priority", priority), next(self._arrivals)
        if priority and not self._has_priorities:
            with checks.about("priority"):
                raise InputError("a priority other than 0 needs scheduling_policy='priority'")
        seed = params.seed if isinstance(params, SamplingParams) else 0
        seed = self._seeds.getrandbits(64) if seed is None else seed
        return Arrival(order, seed, time.time(), client)

    def request(
        self,
        request_id: str,
        prompt: Prompt,
        params: Params,
        arrival: Arrival,
        lora: LoRARequest | None = None,
    ) -> Request:
        adapter = self.adapters.find(lora)
        if adapter and adapter.changes_tower:  # Its embeddings are not those of the base.
            media = [replace(each, key=f"{each.key}+{adapter.key}") for each in prompt.media]
            prompt = replace(prompt, media=media)
        if isinstance(params := self.checked(params), PoolingParams):
            rules = self.require_pooling()
            return PoolingRequest(request_id, prompt, params, rules, arrival, lora, adapter)
        return GenerationRequest(request_id, prompt, params, self.rules, arrival, lora, adapter)
