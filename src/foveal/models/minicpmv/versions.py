"""What differs between the versions. Their configs say nothing of it but `version`."""

from typing import NamedTuple

from foveal.errors import ModelError
from foveal.hub.settings import Settings


class Version(NamedTuple):
    text_model: str
    # 2.5 hands its tower a view as one long row of patches, has no image ids or video, and puts
    # all of an image's slices inside one pair of slice tokens.
    early: bool = False
    packs_frames: bool = False  # Several frames of a video share their tokens.
    thinks: bool = False


VERSIONS = {
    "2.5": Version("llama", early=True),
    "2.6": Version("qwen2"),
    "4.0": Version("llama"),
    "4.5": Version("qwen3", packs_frames=True, thinks=True),
}


def read_version(config: Settings) -> Version:
    """It is a string in some configs, and a number in others."""
    given = config.values.get("version")
    if (name := str(float(given) if type(given) is int else given)) not in VERSIONS:
        raise ModelError(
            f"{config.origin}: MiniCPM-V version {given!r} is not supported; "
            f"it can be {', '.join(VERSIONS)}"
        )
    return VERSIONS[name]
