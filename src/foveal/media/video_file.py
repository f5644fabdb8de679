"""Video files, through PyAV. Only the frames that are asked for become images."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from foveal.arrays import Array
from foveal.errors import InputError

# FFmpeg's other formats include playlists, which would open further files and addresses.
FORMATS = "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,gif"


class VideoFile:
    presampled = False

    def __init__(self, source: bytes | bytearray | str | os.PathLike[str]) -> None:
        self._source = source
        with self._stream() as stream:
            packets = [(p.pts, p.is_discard) for p in stream.container.demux(stream) if p.size]
            # AVI counts its empty frames too, so only MP4's count can be held against a file.
            if len(packets) < stream.frames and "mp4" in stream.container.format.name:
                raise InputError(f"it is cut off after {len(packets)} of {stream.frames} frames")
            stamps = [stamp for stamp, hidden in packets if not hidden]
            tick, nominal_rate = stream.time_base, stream.average_rate or stream.guessed_rate
        self.count = len(stamps)
        if not self.count:
            raise InputError("it has no frames")
        self.times: Array | None = None
        self.rate: float | None = float(nominal_rate) if nominal_rate else None
        if tick and None not in stamps and max(stamps) > min(stamps):
            self.times = (np.sort(stamps) - min(stamps)) * float(tick)
            measured = (self.count - 1) / float(self.times[-1])
            # A header's rate is exact where timestamps are rounded, but it can be plain wrong.
            if not self.rate or abs(measured / self.rate - 1) > 0.05:
                self.rate = measured
        [first] = self.frames([0])
        self.size = first.size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        wanted, frame = Counter(indices), None
        with self._stream() as stream:
            for index, frame in enumerate(stream.container.decode(stream)):
                if index in wanted:
                    yield from [_upright(frame)] * wanted.pop(index)
                if not wanted:
                    return
            if frame is None:
                raise InputError("none of its frames can be decoded")
            # A stream that was cut from a longer one starts with frames that cannot be decoded.
            yield from [_upright(frame)] * wanted.total()

    def digest(self) -> bytes:
        with self._open() as file:
            return hashlib.file_digest(file, "blake2b").digest()

    def _open(self) -> io.BytesIO | io.BufferedReader:
        source = self._source
        return io.BytesIO(source) if isinstance(source, bytes | bytearray) else open(source, "rb")

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        try:
            import av
        except ModuleNotFoundError as error:
            raise InputError("a video file needs PyAV, from the extra `media`") from error
        options = {"format_whitelist": FORMATS}
        try:
            with self._open() as file, av.open(file, "r", container_options=options) as container:
                if not container.streams.video:
                    raise InputError("it has no video stream")
                yield container.streams.video[0]
        except av.FFmpegError as error:
            raise InputError(f"it is not a video that can be read: {error.strerror}") from error
        except OSError as error:
            raise InputError(f"it cannot be read: {error}") from error


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
