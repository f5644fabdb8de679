"""Video files, through PyAV. Only the frames that are asked for become images."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from foveal.arrays import Array
from foveal.errors import InputError
from foveal.extras import needs_extra
from foveal.media import limits
from foveal.media.image_file import File, open_file

# FFmpeg's other formats include playlists, which would open further files and addresses.
FORMATS = "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,gif"
BROADCAST_FORMATS = ("mpegts", "mpeg")  # Their clocks jump where recordings are joined.
MAX_STEADY_RATE = 60


class VideoFile:
    presampled = False

    def __init__(self, source: File) -> None:
        self._source = source
        self._deadline = time.monotonic() + limits.VIDEO_DECODE_SECONDS.value
        with self._stream() as stream:
            limits.require_size(stream.width, stream.height)
            most = limits.FILE_FRAMES.value
            found = ((p.pts, p.is_discard) for p in self._packets(stream) if p.size)
            packets = list(islice(found, most + 1))
            limits.FILE_FRAMES.require(len(packets), f"it has over {most} frames")
            # AVI counts its empty frames too, so only MP4's count can be held against a file.
            if len(packets) < stream.frames and "mp4" in stream.container.format.name:
                raise InputError(f"it is cut off after {len(packets)} of {stream.frames} frames")
            stamps = [stamp for stamp, hidden in packets if not hidden]
            tick, nominal_rate = stream.time_base, stream.average_rate or stream.guessed_rate
            may_jump = stream.container.format.name in BROADCAST_FORMATS
        self.count = len(stamps)
        if not self.count:
            raise InputError("it has no frames")
        self.times: Array | None = None
        self._shown: Array | None = None  # The file's frame at each of ours, if they differ.
        self._mirrored: bool | None = None
        self.rate: float | None = float(nominal_rate) if nominal_rate else None
        if tick and None not in stamps and max(stamps) > min(stamps):
            self.times = (np.sort(stamps) - min(stamps)) * float(tick)
            measured = (self.count - 1) / float(self.times[-1])
            # A header's rate is exact where timestamps are rounded, but it can be plain wrong.
            if not self.rate or abs(measured / self.rate - 1) > 0.05:
                self.rate = measured
            drift = np.abs(self.times * measured - np.arange(self.count)).max()
            if drift > 1 and not may_jump:
                self._steady(self.times, measured)
        [first] = self.frames([0])
        self.size = first.size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        shown = indices if self._shown is None else self._shown[list(indices)].tolist()
        wanted, frame = Counter(shown), None
        with self._stream() as stream:
            decoded = (frame for packet in self._packets(stream) for frame in packet.decode())
            for index, frame in enumerate(decoded):
                if index in wanted:
                    yield from [self._upright(frame)] * wanted.pop(index)
                if not wanted:
                    return
            if frame is None:
                raise InputError("none of its frames can be decoded")
            # A stream that was cut from a longer one starts with frames that cannot be decoded.
            yield from [self._upright(frame)] * wanted.total()

    def digest(self) -> bytes:
        with open_file(self._source) as file:
            return hashlib.file_digest(file, "blake2b").digest()

    def _packets(self, stream: Any) -> Iterator[Any]:
        """The clock runs from the opening, and through whatever is done with the frames."""
        for packet in stream.container.demux(stream):
            if time.monotonic() > self._deadline:
                limit = limits.VIDEO_DECODE_SECONDS
                raise InputError(
                    f"it takes too long to decode: {limit.variable} is {limit.value}. "
                    "Send a shorter or smaller video, or a list of its frames"
                )
            yield packet

    def _steady(self, times: Array, mean_rate: float) -> None:
        """Repeats frames as a player shows them, since every family samples by their number."""
        gaps = np.diff(times)
        rate = max(mean_rate, min(1 / gaps[gaps > 0].min(), MAX_STEADY_RATE))
        self.rate = float(min(rate, limits.FILE_FRAMES.value / times[-1]))
        self.count = round(times[-1] * self.rate) + 1
        self.times = np.arange(self.count) / self.rate
        self._shown = np.searchsorted(times, self.times + 0.5 / self.rate) - 1

    def _upright(self, frame: Any) -> Image.Image:
        if self._mirrored is None:  # Once, since a frame whose side data is read lingers in memory.
            self._mirrored = _is_mirrored(frame)
        limits.require_size(frame.width, frame.height)
        image: Image.Image = frame.to_image()
        if self._mirrored:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        try:
            import av
        except ModuleNotFoundError as error:
            raise InputError(needs_extra("a video file", "media")) from error
        # The decoder's own limit also holds while the file is probed, and if the size changes.
        bounded = {"max_pixels": str(min(limits.PIXELS.value, 2**31 - 1))}
        options, cause = {"format_whitelist": FORMATS} | bounded, ""
        try:
            with (
                open_file(self._source) as file,
                av.open(file, "r", options=options, metadata_errors="replace") as container,
            ):
                if not container.streams.video:
                    raise InputError("it has no video stream")
                stream = container.streams.video[0]
                if stream.codec_context is None:
                    raise InputError("its codec is not supported")
                stream.codec_context.options = bounded
                if not stream.width:  # That is all the decoder tells of a size that it refuses.
                    limit = f"{limits.PIXELS.variable} is {limits.PIXELS.value}"
                    cause = f"its frames are damaged, or have too many pixels: {limit}"
                yield stream
        except av.FFmpegError as error:
            cause = cause or f"it is not a video that can be read: {error.strerror}"
            raise InputError(cause) from error
        except OSError as error:
            raise InputError(f"it cannot be read: {error}") from error


def _is_mirrored(frame: Any) -> bool:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return bool(a * d < b * c)
