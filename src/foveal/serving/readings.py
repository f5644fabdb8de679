"""The metrics of /metrics as objects, for a program that has no server."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from foveal.errors import InputError
from foveal.serving.client import EngineClient


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """vLLM's scripts import this. No metric of Foveal's is one."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # The count up to each bound.


class Readings:
    """As in vLLM, statistics are kept only with `disable_log_stats=False`."""

    def __init__(self, client: EngineClient, disable_log_stats: object) -> None:
        self._registry = None
        if disable_log_stats is False:
            from foveal.serving.metrics import Metrics

            (metrics := Metrics()).observe(client, client.model)
            self._registry = metrics.registry

    def __call__(self) -> list[Metric]:
        if self._registry is None:
            raise InputError("get_metrics needs an engine that was given disable_log_stats=False")
        families = (each for each in self._registry.collect() if each.name.startswith("vllm:"))
        return [metric for family in families for metric in _series(family)]


def _series(family: Any) -> list[Metric]:
    # By labels: each sample's value under its suffix, or under its bound if it is a bucket's.
    series: defaultdict[tuple[Any, ...], dict[str, float]] = defaultdict(dict)
    for sample in family.samples:
        labels = tuple(pair for pair in sample.labels.items() if pair[0] != "le")
        series[labels][sample.labels.get("le", sample.name.removeprefix(family.name))] = (
            sample.value
        )

    def metric(labels: dict[str, str], values: dict[str, float]) -> Metric:
        if family.type == "gauge":
            return Gauge(family.name, labels, values[""])
        if family.type == "counter":
            return Counter(family.name, labels, int(values["_total"]))
        buckets = {bound: int(count) for bound, count in values.items() if bound[0] != "_"}
        return Histogram(family.name, labels, int(values["_count"]), values["_sum"], buckets)

    return [metric(dict(labels), values) for labels, values in series.items()]
