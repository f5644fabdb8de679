"""Loads a video from a file, or from frames that the caller has decoded already."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.decoding.image_file import FILE_TYPES
from foveal.media.decoding.video_file import VideoFile
from foveal.media.images import is_array, load_image, pixel_digest, to_array
from foveal.media.limits import LISTED_PIXELS
from foveal.media.resizing import Size
from foveal.utils import checks
from foveal.utils.arrays import Array

METADATA_KEYS = (
    "fps",
    "total_num_frames",
    "frames_indices",
    "do_sample_frames",
    # These follow from the rest, or only say where the frames came from.
    "duration",
    "width",
    "height",
    "video_backend",
)
SAMPLING_KEYS = ("fps", "num_frames", "do_sample_frames")
MAX_FRAMES = 4096
MAX_SECONDS = 10**9


class Video(Protocol):
    count: int
    size: Size  # The size of the first frame.
    rate: float | None  # Frames a second, if that is known.
    times: Array | None  # Each frame's time in seconds, if that is known.
    presampled: bool  # Whether the caller has chosen the frames already.
    has_audio: bool

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yields these frames, upright and in RGB. The indices must be sorted, and may repeat."""

    def digest(self) -> bytes: ...


class FrameSampling(NamedTuple):
    """The options that every family with video takes."""

    fps: float  # The rate to sample at. A video of unknown rate is assumed to have this one.
    num_frames: int | None
    forced: bool | None

    @classmethod
    def read(cls, options: Mapping[str, Any], fps: float) -> "FrameSampling":
        rate, count, forced = (options.get(key) for key in SAMPLING_KEYS)
        if count is not None and (forced is False or rate is not None):
            raise InputError("num_frames goes with neither fps nor do_sample_frames=False")
        return cls(
            fps if rate is None else checks.positive("fps", rate),
            None if count is None else checks.integer("num_frames", count, 1, MAX_FRAMES),
            None if forced is None else checks.boolean("do_sample_frames", forced),
        )

    def applies_to(self, video: Video) -> bool:
        """Whether to sample frames from this video. If not, every frame is used."""
        wanted = not video.presampled or self.num_frames is not None
        if sampled := wanted if self.forced is None else self.forced:
            return sampled
        if video.count > MAX_FRAMES:
            raise InputError(f"it has {video.count} frames; sample it down to {MAX_FRAMES} or less")
        return False


def frame_times(video: Video, indices: Sequence[int], assumed_rate: float) -> list[float]:
    """The seconds of these frames. A file's follow from its rate, as they do in transformers."""
    if isinstance(video, FrameList) and video.times is not None:
        times = [float(video.times[index]) for index in indices]
    else:
        times = [index / (video.rate or assumed_rate) for index in indices]
    if not video.count / (video.rate or assumed_rate) + max(times) < MAX_SECONDS:
        raise InputError(f"its rate or its frames' times make it last over {MAX_SECONDS:,} seconds")
    return times


def clock(seconds: float) -> str:
    return f"{int(seconds // 60):02d}:{int(seconds % 60):02d}"


def load_video(source: Any, vet: Callable[[Size, int], object] | None = None) -> Video:
    """Takes a file's path or bytes, a list or array of frames, or (frames, metadata).

    `vet` can refuse a file's frames, by their size and number, before they are decoded.
    """
    if isinstance(source, FILE_TYPES):
        return VideoFile(source, vet)
    frames, metadata = source if has_metadata(source) else (source, None)
    if hasattr(metadata, "fps"):  # transformers' VideoMetadata.
        metadata = {key: getattr(metadata, key, None) for key in METADATA_KEYS}
    return FrameList(frames, checks.mapping("a video's metadata", metadata, METADATA_KEYS))


def has_metadata(source: object) -> bool:
    if not isinstance(source, tuple) or len(source) != 2:
        return False
    return isinstance(source[1], Mapping | None) or hasattr(source[1], "fps")


class FrameList:
    has_audio = False

    def __init__(self, frames: Any, metadata: Mapping[str, Any]) -> None:
        if is_array(frames):
            frames = _from_array(to_array(frames))
        listed = checks.items("a video", frames)
        self._frames = [_frame(number, frame, len(listed)) for number, frame in enumerate(listed)]
        if not self._frames:
            raise InputError("it has no frames")
        self.count, self.size = len(self._frames), self._frames[0].size
        given = {key: value for key, value in metadata.items() if value is not None}
        self.presampled = not checks.boolean("do_sample_frames", given.get("do_sample_frames", 0))
        self.rate: float | None = None
        self.times: Array | None = None
        # These describe the whole video, from which the frames were picked.
        if "fps" in given:
            fps = checks.positive("the metadata's fps", given["fps"])
            total = checks.positive("total_num_frames", given.get("total_num_frames", self.count))
            self.rate = self.count / total * fps
            if "frames_indices" in given:
                self.times = _indices(given["frames_indices"], self.count) / fps
        elif "duration" in given:
            self.rate = self.count / checks.positive("duration", given["duration"])

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self._frames[index] for index in indices)

    def digest(self) -> bytes:
        times = None if self.times is None else self.times.tolist()
        digest = hashlib.blake2b(repr((self.rate, times, self.presampled)).encode(), person=b"list")
        for frame in self._frames:
            digest.update(pixel_digest(frame))
        return digest.digest()


def _from_array(frames: Array) -> list[Array]:
    if frames.ndim != 4:
        raise InputError(f"a video array must be 4-D, not of shape {frames.shape}")
    # qwen-vl-utils gives floats that go up to 255.
    if frames.dtype.kind == "f" and frames.size and 1 < frames.max() <= 255 and frames.min() >= 0:
        return [np.rint(frame).astype(np.uint8) for frame in frames]
    return list(frames)


def _frame(number: int, source: object, count: int) -> Image.Image:
    with checks.naming(f"frame {number}"):
        frame = load_image(source)
    # All frames get one size, so each is checked as if all had its size, and the first fails early.
    pixels = count * frame.width * frame.height
    problem = f"{count} frames of {frame.width}x{frame.height} have {pixels} pixels"
    LISTED_PIXELS.require(pixels, problem)
    return frame


def _indices(given: Any, count: int) -> Array:
    listed = checks.items("frames_indices", to_array(given).tolist() if is_array(given) else given)
    if len(listed) != count:
        raise InputError(f"it has {count} frames, but {len(listed)} frames_indices")
    return np.array([checks.number("frames_indices", index, low=0) for index in listed])
