"""/metrics, under vLLM's names, so that its dashboards work."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foveal.backends.ops import BLOCK_TOKENS
from foveal.outputs import FinishReason, RequestMetrics
from foveal.prompts.multimodal.items import ItemCache
from foveal.requests.observer import Observer
from foveal.serving.client import EngineClient
from foveal.serving.loop import EngineLoop

SECONDS = [n * 10**power / 10_000 for power in range(7) for n in (10, 15, 25, 40, 60)]
TOKENS = [n * 10**power for power in range(6) for n in (1, 2, 5)]

LABELS = ("model_name", "engine")
COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached ones included.",
    "generation_tokens": "Tokens of answers.",
    "prefix_cache_queries": "Tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Tokens that were found in the prefix cache.",
    "spec_decode_num_drafts": "Runs of draft tokens.",
    "spec_decode_num_draft_tokens": "Draft tokens that were proposed.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a choice.",
    "request_time_per_output_token_seconds": "A choice's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From a prepared prompt to its first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "A prompt's tokens.",
    "request_generation_tokens": "A choice's tokens.",
    "request_max_num_generation_tokens": "The tokens of a request's longest choice.",
    "request_params_n": "A request's choices.",
    "request_params_max_tokens": "A request's max_tokens, if it has one.",
    "iteration_tokens_total": "A step's tokens.",
}


class Metrics:
    """A model's counts outlive its engines. The label `engine` numbers the replicas."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(readings := _Readings())
        self._readings = readings

        def make(kind: Any, name: str, meaning: str, *more: str, **how: Any) -> Any:
            return kind(f"vllm:{name}", meaning, [*LABELS, *more], registry=registry, **how)

        self._events = {name: make(Counter, name, meaning) for name, meaning in COUNTERS.items()}
        for name, meaning in HISTOGRAMS.items():
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            self._events[name] = make(Histogram, name, meaning, buckets=buckets)
        self._ends = make(Counter, "request_success", "Choices that have ended.", "finished_reason")
        own: dict[str, Any] = {"labelnames": LABELS[:1], "registry": registry}
        self._loaded = Gauge("foveal:model_loaded", "1 while the model is in memory.", **own)
        self._loads = Counter("foveal:model_loads", "The times that it was loaded.", **own)

    def observe(self, client: EngineClient, model_name: str) -> None:
        self._loaded.labels(model_name).set(1)
        self._loads.labels(model_name).inc()
        self._readings.loops[model_name] = client.replicas.loops
        for number, engine in enumerate(client.engines):
            engine.observer = _Events(self._events, self._ends, (model_name, str(number)))

    def forget_engines(self, model_name: str) -> None:
        self._loaded.labels(model_name).set(0)
        self._readings.retire(model_name)


class _Events(Observer):
    def __init__(self, metrics: dict[str, Any], ends: Any, labels: tuple[str, str]) -> None:
        self._series = {name: each.labels(*labels) for name, each in metrics.items()}
        reasons = ("stop", "length", "abort", "error", "repetition")
        self._ends = {reason: ends.labels(*labels, reason) for reason in reasons}

    def step(self, tokens: int) -> None:
        self._series["iteration_tokens_total"].observe(tokens)

    def first_token(self, metrics: RequestMetrics, prompt_tokens: int, cached: int) -> None:
        self._series["time_to_first_token_seconds"].observe(metrics.first_token_latency)
        self._series["prompt_tokens"].inc(prompt_tokens)
        self._series["prefix_cache_queries"].inc(prompt_tokens)
        self._series["prefix_cache_hits"].inc(cached)

    def token(self, gap: float | None) -> None:
        self._series["generation_tokens"].inc()
        if gap is not None:
            self._series["inter_token_latency_seconds"].observe(gap)

    def draft(self, tokens: int, accepted: int) -> None:
        self._series["spec_decode_num_drafts"].inc()
        self._series["spec_decode_num_draft_tokens"].inc(tokens)
        self._series["spec_decode_num_accepted_tokens"].inc(accepted)

    def finish(
        self, reason: FinishReason, metrics: RequestMetrics, prompt_tokens: int, tokens: int
    ) -> None:
        self._ends[reason].inc()
        if reason == "abort" or not metrics.first_token_ts:
            return
        decode = metrics.last_token_ts - metrics.first_token_ts
        values = {
            "e2e_request_latency_seconds": time.time() - metrics.arrival_time,
            "request_queue_time_seconds": metrics.scheduled_ts - metrics.queued_ts,
            "request_prefill_time_seconds": metrics.first_token_ts - metrics.scheduled_ts,
            "request_decode_time_seconds": decode,
            "request_inference_time_seconds": metrics.last_token_ts - metrics.scheduled_ts,
            "request_prompt_tokens": prompt_tokens,
            "request_generation_tokens": tokens,
        }
        if tokens > 1:
            values["request_time_per_output_token_seconds"] = decode / (tokens - 1)
        for name, value in values.items():
            self._series[name].observe(value)

    def request(self, choices: int, max_tokens: int | None, longest: int) -> None:
        self._series["request_params_n"].observe(choices)
        self._series["request_max_num_generation_tokens"].observe(longest)
        if max_tokens:
            self._series["request_params_max_tokens"].observe(max_tokens)


class _Reading(NamedTuple):
    kind: Any
    name: str
    meaning: str
    labels: tuple[tuple[str, str], ...]


class _Readings(Collector):
    """The metrics that are read from the engines at each scrape."""

    def __init__(self) -> None:
        self.loops: dict[str, Sequence[EngineLoop]] = {}
        self._past: defaultdict[_Reading, float] = defaultdict(float)

    def retire(self, model_name: str) -> None:
        """Keeps the counters' values. A gauge ends with its engine."""
        for reading, value in _readings(model_name, self.loops.pop(model_name)):
            if reading.kind is CounterMetricFamily:
                self._past[reading] += value

    def collect(self) -> Iterator[Metric]:
        values, families = self._past.copy(), dict[str, Any]()
        for model_name, loops in self.loops.items():
            for reading, value in _readings(model_name, loops):
                values[reading] += value
        for (kind, name, meaning, labels), value in values.items():
            family = kind(f"vllm:{name}", meaning, labels=[*dict(labels)])
            families.setdefault(name, family).add_metric([*dict(labels).values()], value)
        yield from families.values()


def _readings(model_name: str, loops: Sequence[EngineLoop]) -> Iterator[tuple[_Reading, float]]:
    for number, loop in enumerate(loops):
        for kind, name, meaning, value, more in _read(loop, is_first=number == 0):
            labels = *zip(LABELS, (model_name, str(number)), strict=True), *more.items()
            yield _Reading(kind, name, meaning, labels), value


def _read(
    loop: EngineLoop, is_first: bool
) -> Iterator[tuple[Any, str, str, float, dict[str, str]]]:
    scheduler, media = loop.engine.scheduler, loop.engine.builder.prompts.media
    is_up, pool = not loop.trouble, scheduler.pool
    usage = 1 - pool.free / pool.blocks
    for name, meaning, value in (
        ("num_requests_running", "Sequences in the batch.", len(scheduler.running)),
        ("num_requests_waiting", "Sequences in the queue.", len(scheduler.waiting)),
        ("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", usage),
        ("engine_up", "1 while the replica takes requests.", 1),
    ):
        yield GaugeMetricFamily, name, meaning, value if is_up else 0, {}
    cache = media.loader.cache if media and is_first else ItemCache(0)  # The replicas share one.
    for name, meaning, value in (
        ("num_preemptions", "Sequences that had to yield their KV.", scheduler.preemptions),
        ("mm_cache_queries", "Items looked for in the processor cache.", cache.queries),
        ("mm_cache_hits", "Items found in the processor cache.", cache.hits),
    ):
        yield CounterMetricFamily, name, meaning, value, {}
    settings = {
        "block_size": str(BLOCK_TOKENS),
        "num_gpu_blocks": str(pool.blocks),
        "enable_prefix_caching": str(scheduler.capacity.caches_prefixes),
    }
    yield GaugeMetricFamily, "cache_config_info", "The KV cache's settings, as labels.", 1, settings
