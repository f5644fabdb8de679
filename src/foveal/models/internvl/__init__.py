"""InternVL 2.5 to 3.5: InternViT over tiles, a pixel shuffle, and one of Qwen's decoders."""

from foveal.models.base import Family
from foveal.models.internvl.model import build
from foveal.models.internvl.processor import InternVLProcessor

FAMILY = Family(build, InternVLProcessor, ("<|im_end|>", "<|endoftext|>"), splits_reasoning=True)
