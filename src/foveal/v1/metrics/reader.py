"""What `LLM.get_metrics` returns, where vLLM keeps it."""

from foveal.serving.readings import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
