"""LLaVA: some layers of a tower, a two-layer projector, and any decoder. Pixtral is one too."""

from foveal.models.base import Family
from foveal.models.llava.model import build
from foveal.models.llava.processor import open_processor

FAMILY = Family(build, open_processor, stop_tokens=("<|im_end|>",))
