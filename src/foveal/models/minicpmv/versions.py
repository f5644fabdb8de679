"""What differs between MiniCPM-V's versions. Their configs give only the version number."""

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
    """The config's `version` is a string in some checkpoints, and a number in others."""
    given = config.values.get("version")
    if (name := str(float(given) if type(given) is int else given)) not in VERSIONS:
        raise ModelError(
            f"{config.origin}: MiniCPM-V version {given!r} is not supported; "
            f"it can be {', '.join(VERSIONS)}"
        )
    return VERSIONS[name]
