"""The table of modalities. Shared code looks a modality up here, and names none."""

from collections.abc import Collection
from typing import Any

from foveal.errors import InputError
from foveal.media.decoding.container import has_only_sound
from foveal.media.decoding.image_file import File
from foveal.prompts.modalities.audio import Recordings
from foveal.prompts.modalities.base import Modality, Source, Sources
from foveal.prompts.modalities.image import Images
from foveal.prompts.modalities.video import Videos
from foveal.utils import checks

IMAGE, AUDIO, VIDEO = Images(), Recordings(), Videos()
# The quickest to prepare comes first.
MODALITIES: dict[str, Modality] = {each.name: each for each in (IMAGE, AUDIO, VIDEO)}


def modality_of_part(kind: object) -> Modality | None:
    """The modality that a chat's part of this type carries, if it carries one."""
    return next((each for each in MODALITIES.values() if str(kind) in each.parts), None)


def modality_of_file(head: bytes, file: File | None = None) -> Modality:
    """A file that no other modality knows is an image, whose decoder says what is wrong with it.

    Only the whole `file` can show that an MP4 or a WebM has no pictures.
    """
    found = next((each for each in MODALITIES.values() if each.recognizes(head)), IMAGE)
    return AUDIO if found is VIDEO and file is not None and has_only_sound(file) else found


def require_modality(modality: str, taken: Collection[str], why: str = "") -> None:
    if modality not in taken:
        refused, *others = (MODALITIES[name].plural for name in (modality, *taken))
        only = f", only {' and '.join(others)}" if others else ""
        raise InputError(f"this model takes no {refused}{only}" + (why and f": {why}"))


def prompt_sources(multi_modal_data: object, multi_modal_uuids: object) -> Sources:
    data = checks.mapping("multi_modal_data", multi_modal_data, MODALITIES)
    uuids = checks.mapping("multi_modal_uuids", multi_modal_uuids, MODALITIES)
    found = {}
    for name, modality in MODALITIES.items():
        sources = [] if data.get(name) is None else modality.from_data(data[name])
        if sources := _with_uuids(sources, uuids.get(name)):
            found[name] = sources
    return found


def io_options(media_io_kwargs: object) -> dict[str, Any]:
    """Turns vLLM's `media_io_kwargs` into processor options."""
    options: dict[str, Any] = {}
    for name, given in checks.mapping("media_io_kwargs", media_io_kwargs, MODALITIES).items():
        options |= MODALITIES[name].io_options(given)
    return options


def _with_uuids(sources: list[Source], uuids: object) -> list[Source]:
    if uuids is None:
        return sources
    listed = [uuids] if isinstance(uuids, str) else checks.items("multi_modal_uuids", uuids)
    sources = sources or [Source()] * len(listed)
    if len(listed) != len(sources):
        raise InputError(f"there are {len(listed)} multi_modal_uuids for {len(sources)} items")
    return [source.labelled(uuid) for source, uuid in zip(sources, listed, strict=True)]
