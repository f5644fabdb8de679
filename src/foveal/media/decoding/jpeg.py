"""Opens JPEGs, including those that viewers accept and Pillow alone does not."""

import io
import re
from contextlib import suppress
from typing import IO, Any

from PIL import Image, JpegImagePlugin

from foveal.errors import InputError
from foveal.utils.extras import needs_extra

START, END = b"\xff\xd8\xff", b"\xff\xd9"
MARKER = re.compile(rb"\xff+([^\xff])")
# These markers start a frame. The three others in their range do not.
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
ARITHMETIC_FRAMES = range(0xC9, 0xD0)
# Padding that covers a decoder's look-ahead. The two differ in every bit, and hold no marker.
FILLERS = b"\x55" * 16, b"\xaa" * 16


def open_jpeg(file: IO[bytes]) -> Image.Image:
    data = file.read()
    kind, precision_at = _frame_header(data)
    if data[precision_at : precision_at + 1] == b"\x0c":
        # The file has 12 bits. Pillow reads its size and metadata if the header claims 8.
        disguised = data[:precision_at] + b"\x08" + data[precision_at + 1 :]
        return _TwelveBit(disguised, data)
    return _Jpeg(data, kind)


def _frame_header(data: bytes) -> tuple[int, int]:
    """Returns the frame's marker and the offset of its precision byte, or zeros if it has none."""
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
        if kind in ARITHMETIC_FRAMES:  # The arithmetic decoder needs the whole file at once.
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
