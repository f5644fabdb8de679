"""MiniCPM-V 2.5 to 4.5: SigLIP over slices of any shape, a resampler, and Llama or Qwen."""

from foveal.models.base import Family
from foveal.models.minicpmv.model import build
from foveal.models.minicpmv.processor import MiniCPMProcessor

FAMILY = Family(build, MiniCPMProcessor, stop_tokens=("<|eot_id|>", "<|im_end|>", "<|endoftext|>"))
