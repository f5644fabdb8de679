"""Opens an image file by its content. No pixel is decoded until its size has been checked."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from foveal.errors import InputError
from foveal.media import limits
from foveal.media.decoding.process import DecoderProcess
from foveal.media.kinds import HEAD_BYTES, NO_AUDIO, is_audio, is_heif, is_pdf, is_text, is_video
from foveal.utils.extras import needs_extra

File: TypeAlias = bytes | bytearray | str | os.PathLike[str]
FILE_TYPES = (bytes, bytearray, str, os.PathLike)  # A file's bytes, or its path.

# Only these are opened, since some of Pillow's other decoders run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# Pillow ignores these boxes, which name the colour primaries and the transfer function.
CODE_POINTS = {"AVIF": rb"(?s)colrnclx\0(.)\0(.)", "PNG": rb"(?s)\0\0\0\x04cICP(.)(.)"}
METADATA_BYTES = 1 << 16
START, END = b"\xff\xd8\xff", b"\xff\xd9"
MARKER = re.compile(rb"\xff+([^\xff])")
# These markers start a frame. The three others in their range do not.
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
ARITHMETIC_FRAMES = range(0xC9, 0xD0)
# Padding that covers a decoder's look-ahead. The two differ in every bit, and hold no marker.
FILLERS = b"\x55" * 16, b"\xaa" * 16
_heif_decoder = DecoderProcess("heif", "pillow_heif")


def open_file(source: File) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(source) if isinstance(source, bytes | bytearray) else open(source, "rb")


@contextmanager
def decoding() -> Iterator[None]:
    """Turns any failure inside the block into an InputError that blames the file."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        limit = limits.PIXELS
        raise InputError(f"it has too many pixels: {limit.variable} is {limit.value}") from None
    except Exception as error:  # A decoder reports damage by whatever fails first.
        raise InputError(f"it cannot be read: {str(error) or type(error).__name__}") from error


@contextmanager
def open_image(source: File) -> Iterator[Image.Image]:
    # Pillow's limit is global, and by default it warns of a 100-megapixel photo.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.value)
    with decoding(), open_file(source) as file:
        seekable = file if file.seekable() else io.BytesIO(file.read())
        with _identified(seekable) as image:
            limits.require_size(*image.size)
            yield image


def _identified(file: IO[bytes]) -> Image.Image:
    if not (head := file.read(HEAD_BYTES)):
        raise InputError("it is empty")
    file.seek(0)
    try:
        if head.startswith(START):
            return open_jpeg(file)
        return _with_code_points(Image.open(file, formats=FORMATS), file)
    except (UnidentifiedImageError, SyntaxError, IndexError, TypeError, struct.error) as error:
        if head.startswith(START):
            raise InputError(f"it is a JPEG that is damaged, or of a rare kind: {error}") from error
        if is_heif(head):  # AVIF can look like HEIF, so this comes after Pillow has failed.
            file.seek(0)
            return HeifImage(file.read())
    if is_pdf(head):
        raise InputError("it is a PDF, which goes in a chat's `file` part")
    if is_video(head):
        raise InputError("it is a video, which goes in a chat's `video_url` part")
    if is_audio(head):
        raise InputError(NO_AUDIO)
    other = "but looks like text" if is_text(head) else "or it is damaged"
    raise InputError(f"it is not an image in one of {', '.join(FORMATS)}, HEIC, {other}")


def _with_code_points(image: Image.Image, file: IO[bytes]) -> Image.Image:
    if pattern := CODE_POINTS.get(image.format or ""):
        place = file.tell()
        file.seek(0)
        if found := re.search(pattern, file.read(METADATA_BYTES)):
            image.info["cicp"] = tuple(b"".join(found.groups()))
        file.seek(place)
    return image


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


class HeifImage(Image.Image):
    format = "HEIF"

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data = data
        header, _ = _heif_decoder.ask(data, decodes=False)
        self._mode, self._size = header["mode"], tuple(header["size"])
        self.n_frames = header["images"]
        self.info = {"icc_profile": bytes.fromhex(header["profile"]), "cicp": header["cicp"]}

    def load(self) -> Any:
        if self._data:
            header, pixels = _heif_decoder.ask(self._data, decodes=True)
            image = Image.frombytes(header["mode"], tuple(header["size"]), pixels)
            self.im, self._mode, self._size, self._data = image.im, image.mode, image.size, b""
        return super().load()
