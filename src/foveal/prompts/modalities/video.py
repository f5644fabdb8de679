"""Videos: files, arrays, and lists of frames."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from foveal.errors import InputError
from foveal.media.audio import load_audio
from foveal.media.decoding.image_file import FILE_TYPES
from foveal.media.images import is_array
from foveal.media.kinds import is_video
from foveal.media.limits import FILE_BYTES, Stall
from foveal.media.resizing import Size
from foveal.media.urls import Reach, data_url_header, decode_base64, read_url
from foveal.media.videos import MAX_FRAMES, SAMPLING_KEYS, has_metadata, load_video
from foveal.prompts.modalities.audio import heard, least_tokens
from foveal.prompts.modalities.base import Decoded, Modality, Room, Source, Terms
from foveal.utils import checks

if TYPE_CHECKING:
    from foveal.models.processor import Item, Processor

PLANNED_FRAMES, PLANNED_SIZE = 32, (1280, 720)


class Videos(Modality):
    name, pool, unit = "video", "videos", "a video's frame"
    parts: Mapping[str, str] = {"video_url": "video_url", "video": "video"}
    methods = ("process_video", "dummy_video")
    stall = Stall("VLLM_VIDEO_FETCH_TIMEOUT", 30)
    remedy = "Send a shorter video, or lower num_frames or fps in mm_processor_kwargs"
    hints = ("width", "height", "num_frames")
    largest_unit: Mapping[str, int] = {"width": 8192, "height": 8192, "num_frames": 1}
    linked_options = SAMPLING_KEYS
    listed_options = ("fps",)  # qwen-vl-utils lists a rate for each video.
    settings_files = ("video_preprocessor_config.json",)

    def from_data(self, data: Any) -> list[Source]:
        """A list of images is one video, and any other list is several."""
        if isinstance(data, Mapping):
            raise InputError("embeddings can stand for an image, but not for a video")
        if is_array(data):
            return [Source(video) for video in (data if data.ndim == 5 else [data])]
        if has_metadata(data) or not isinstance(data, list | tuple):
            return [Source(data)]
        first: Any = data[0] if data else None
        is_frame = isinstance(first, Image.Image) or (is_array(first) and first.ndim < 4)
        return [Source(data)] if is_frame else [Source(video) for video in data]

    def from_part(self, part: Mapping[str, Any]) -> list[Source]:
        if "detail" in part:
            raise InputError("a video part does not support 'detail'; see mm_processor_kwargs")
        return super().from_part(part)

    def recognizes(self, head: bytes) -> bool:
        return is_video(head)

    def read_file(self, data: bytes, name: str) -> tuple[dict[str, Any], str]:
        notice = f"{name[:200]!r} has a soundtrack, which only a model that takes audio hears"
        return {"type": "video", "video": data}, notice if load_video(data).has_audio else ""

    def io_options(self, given: object) -> dict[str, Any]:
        """In vLLM, -1 means no limit."""
        asked = checks.mapping("media_io_kwargs.video", given, ("num_frames", "fps"))
        limits = {key: value for key, value in asked.items() if value != -1}
        return {"do_sample_frames": False} if asked and not limits else limits

    def fetched(self, data: Any, reach: Reach) -> object:
        """In a list of frames, each URL is one frame."""
        if isinstance(data, str):
            return _frames_in_url(data) or super().fetched(data, reach)
        if has_metadata(data):
            return self.fetched(data[0], reach), data[1]
        if is_array(data) or isinstance(data, FILE_TYPES):
            return data
        return _fetched_frames(checks.items("a video", data), reach)

    def decode(self, data: object, processor: Processor, terms: Terms, room: Room) -> Decoded:
        def vet(size: Size, frames: int) -> None:
            seen = processor.slots(self.name, processor.dummy_video(options, size, frames))
            room(seen + (least_tokens(sound, processor, options) if sound else 0))

        def process() -> Item:
            item = replace(processor.process_video(video, options), original_size=video.size)
            if not sound:
                return replace(item, omitted_audio=video.has_audio)
            with checks.naming("its soundtrack"):
                after = heard(sound, processor, options)
            views = item.views + after.views
            return replace(item, text=item.text + after.text, views=views, seconds=after.seconds)

        options, video, sound = terms.options, load_video(data, vet), None
        if video.has_audio and terms.takes_soundtracks:
            with checks.naming("its soundtrack"):
                sound = load_audio(data)
        return Decoded(video.digest() + b"with sound" * bool(sound), options, process)

    def dummy(self, processor: Processor, terms: Terms, hints: Mapping[str, int]) -> Item:
        size = self.hinted_size(hints) or PLANNED_SIZE
        return processor.dummy_video(terms.options, size, hints.get("num_frames", PLANNED_FRAMES))


def _frames_in_url(url: str) -> list[bytes] | None:
    """The frames that a `data:video/jpeg` URL lists between commas."""
    fields, start = data_url_header(url)
    if fields[:1] != ["video/jpeg"] or "base64" not in fields:
        return None
    _require_listable(url.count(",", start) + 1)
    return [decode_base64(frame) for frame in url[start:].split(",")]


def _fetched_frames(frames: list[object], reach: Reach) -> list[object]:
    _require_listable(sum(isinstance(frame, str) for frame in frames))
    total = 0
    for number, frame in enumerate(frames):
        if isinstance(frame, str):
            with checks.naming(f"frame {number}"):
                frames[number] = data = read_url(frame, reach)
            total += len(data)
            FILE_BYTES.require(total, f"up to frame {number}, it has {total} bytes")
    return frames


def _require_listable(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise InputError(f"it lists {frames} frames; sample it down to {MAX_FRAMES} or less")
