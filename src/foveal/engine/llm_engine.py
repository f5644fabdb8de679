"""`LLMEngine`, where vLLM keeps it."""

from foveal.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
