"""The limits on input that no option sets. Each is an environment variable; see docs/limits.md."""

import os
from typing import NamedTuple

from foveal.errors import InputError


class Ceiling(NamedTuple):
    variable: str
    default: int

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable, "").strip() or str(self.default)
        if not (text.isdecimal() and int(text)):
            raise InputError(f"{self.variable} must be a whole number above 0, not {text!r}")
        return int(text)

    def require(self, amount: int, problem: str) -> None:
        if amount > self.value:
            raise InputError(f"{problem}, but {self.variable} is {self.value}")


class Stall(NamedTuple):
    """The seconds for which the server behind a URL may be silent."""

    variable: str
    default: float


IMAGE_STALL = Stall("VLLM_IMAGE_FETCH_TIMEOUT", 5)
FILE_BYTES = Ceiling("FOVEAL_MAX_FILE_BYTES", 256 << 20)
PIXELS = Ceiling("FOVEAL_MAX_PIXELS", 200_000_000)
# Resizing also takes memory per row and column, so a thin strip costs far more than its pixels.
SIDE = Ceiling("FOVEAL_MAX_SIDE", 1_000_000)
PAGES = Ceiling("FOVEAL_MAX_PAGES", 999)
SEPARATE_PAGES = Ceiling("FOVEAL_MAX_SEPARATE_PAGES", 100_000)
DECODE_SECONDS = Ceiling("FOVEAL_MAX_DECODE_SECONDS", 30)
VIDEO_DECODE_SECONDS = Ceiling("FOVEAL_MAX_VIDEO_DECODE_SECONDS", 120)
PDF_DPI = Ceiling("FOVEAL_PDF_DPI", 144)
FILE_FRAMES = Ceiling("FOVEAL_MAX_FILE_FRAMES", 1_000_000)
AUDIO_SECONDS = Ceiling("FOVEAL_MAX_AUDIO_SECONDS", 24 * 3600)
LISTED_PIXELS = Ceiling("FOVEAL_MAX_LISTED_PIXELS", 500_000_000)
CHARACTERS = Ceiling("FOVEAL_MAX_CHARACTERS", 8_000_000)
JSON_VALUES = Ceiling("FOVEAL_MAX_JSON_VALUES", 2_000_000)


def read_all() -> dict[str, int]:
    return {c.variable: c.value for c in globals().values() if isinstance(c, Ceiling)}


def require_size(width: int, height: int) -> None:
    problem = f"it has {width}x{height} pixels"
    PIXELS.require(width * height, problem)
    SIDE.require(max(width, height), problem)
