"""`LLM`, where vLLM keeps it."""

from foveal.llm import LLM

__all__ = ["LLM"]
