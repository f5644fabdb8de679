"""Qwen2.5-VL: a windowed tower at the image's own resolution, and Qwen2 with 3-D positions."""

from foveal.models.base import Family
from foveal.models.qwen2_5_vl.model import build
from foveal.models.qwen2_5_vl.processor import QwenProcessor

FAMILY = Family(build, QwenProcessor, stop_tokens=("<|im_end|>", "<|endoftext|>"))
