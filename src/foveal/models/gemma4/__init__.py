"""Gemma 4: a tower that keeps an image's shape within a budget of tokens. E2B and E4B hear too."""

from foveal.models.base import Family
from foveal.models.decoders.transformer import GEMMA4
from foveal.models.gemma4.model import build
from foveal.models.gemma4.processor import Gemma4Processor

FAMILY = Family(build, Gemma4Processor, GEMMA4.stop_tokens, GEMMA4.not_held, splits_reasoning=True)
