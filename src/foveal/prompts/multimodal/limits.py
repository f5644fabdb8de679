"""`limit_mm_per_prompt`: how many items a prompt may have, and what to plan memory for."""

from collections.abc import Mapping
from dataclasses import dataclass

from foveal.media.resizing import Size
from foveal.utils import checks

NAME = "limit_mm_per_prompt"
DEFAULT_COUNT = 999
DEFAULT_FRAMES = 32
DEFAULT_FRAME_SIZE = (1280, 720)


@dataclass(frozen=True)
class ModalityLimit:
    count: int
    size: Size | None
    frames: int


def read_limit(limits: object, modality: str) -> ModalityLimit:
    # No model takes audio, so any limit on audio is accepted.
    limit = checks.mapping(NAME, limits, ("image", "video", "audio")).get(modality, {})
    keys = ["count", "width", "height", *(["num_frames"] if modality == "video" else [])]
    given = checks.mapping(NAME, limit if isinstance(limit, Mapping) else {"count": limit}, keys)
    count = checks.integer(f"{NAME}'s count", given.pop("count", DEFAULT_COUNT), low=0)
    frames = checks.integer(f"{NAME}'s num_frames", given.pop("num_frames", DEFAULT_FRAMES), low=1)
    if not given:
        return ModalityLimit(count, None, frames)
    width, height = (checks.integer(f"{NAME}'s {k}", given.get(k), 1) for k in ("width", "height"))
    return ModalityLimit(count, (width, height), frames)
