"""Whisper, in every size, with its turbo and distilled forms."""

from foveal.models.base import Family
from foveal.models.whisper.decoding import read_decoding
from foveal.models.whisper.model import build
from foveal.models.whisper.processor import WhisperProcessor

FAMILY = Family(build, WhisperProcessor, decoding=read_decoding)
