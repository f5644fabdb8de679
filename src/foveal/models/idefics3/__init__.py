"""Idefics3, the architecture of SmolVLM: SigLIP over tiles, a pixel shuffle, and Llama."""

from foveal.models.base import Family
from foveal.models.idefics3.model import build
from foveal.models.idefics3.processor import Idefics3Processor
from foveal.models.idefics3.video import SmolVLMProcessor
from foveal.models.ocr_recipe import DOCTAGS

FAMILY = Family(build, Idefics3Processor, ocr=DOCTAGS)
SMOLVLM2 = Family(build, SmolVLMProcessor)
