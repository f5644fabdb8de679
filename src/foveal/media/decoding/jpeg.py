"""The JPEG files that viewers open, and Pillow alone does not."""

import io
import re
from contextlib import suppress
from typing import IO, Any

from PIL import Image, JpegImagePlugin

from foveal.errors import InputError
from foveal.utils.extras import needs_extra

START, END = b"\xff\xd8\xff", b"\xff\xd9"
MARKER = re.compile(rb"\xff+([^\xff])")
# The markers that start a frame. The others in their range start tables.
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
ARITHMETIC_FRAMES = range(0xC9, 0xD0)
# Enough for a decoder's look-ahead. They differ in every bit, and neither is a marker.
FILLERS = b"\x55" * 16, b"\xaa" * 16


def open_jpeg(file: IO[bytes]) -> Image.Image:
    data = file.read()
    kind, precision_at = _frame_header(data)
    if data[precision_at : precision_at + 1] == b"\x0c":
        # Pillow reads the size and the metadata, once it takes the file for one of 8 bits.
        disguised = data[:precision_at] + b"\x08" + data[precision_at + 1 :]
        return _TwelveBit(disguised, data)
    return _Jpeg(data, kind)


def _frame_header(data: bytes) -> tuple[int, int]:
    """The frame's marker, and where its precision lies. Both are 0 if there is no frame."""
    at = 2
    while found := MARKER.search(data, at):
        if found[1][0] in FRAMES:
            return found[1][0], found.end() + 2
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
    return 0, 0


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def __init__(self, data: bytes, kind: int) -> None:
        super().__init__(io.BytesIO(data))
        self._data = data
        if kind in ARITHMETIC_FRAMES:  # Its decoder cannot wait for a next block.
            self.decodermaxblock = len(data)

    def load(self) -> Any:
        try:
            return super().load()
        except OSError:
            # If the pixels do not depend on what follows the file, it lacks only its end marker.
            first, second = map(self._followed_by, FILLERS)
            if first is None or second is None or first.tobytes() != second.tobytes():
                raise
        self.im, self.tile = first.im, []
        return super().load()

    def _followed_by(self, filler: bytes) -> Image.Image | None:
        # Without an end marker, a sequential decoder fails rather than paint missing rows grey.
        end = END if self.info.get("progressive") else b""
        data = self._data.removesuffix(END[:1]) + filler + end
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        image.decodermaxblock = len(data)
        with suppress(OSError):
            image.load()
            return image
        return None


class _TwelveBit(JpegImagePlugin.JpegImageFile):
    def __init__(self, disguised: bytes, data: bytes) -> None:
        super().__init__(io.BytesIO(disguised))
        self._data = data

    def load(self) -> Any:
        if self.tile:
            try:
                import av
            except ModuleNotFoundError as error:
                raise InputError(needs_extra("a 12-bit JPEG", "media")) from error
            decoder: Any = av.CodecContext.create("mjpeg", "r")
            decoder.options = {
                "err_detect": "explode",
                "max_pixels": str(self.width * self.height * 2 + 4096),
            }
            [frame] = decoder.decode(av.Packet(self._data))
            self.im, self.tile = frame.to_image().convert(self.mode).im, []
        return super().load()
