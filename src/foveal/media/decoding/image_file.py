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
from foveal.media.kinds import HEAD_BYTES, IS_AUDIO, is_audio, is_heif, is_pdf, is_text, is_video
from foveal.utils.extras import needs_extra

File: TypeAlias = bytes | bytearray | str | os.PathLike[str]
FILE_TYPES = (bytes, bytearray, str, os.PathLike)  # A file's bytes, or its path.

# Only these are opened, since some of Pillow's other decoders run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# Pillow ignores these boxes, which name the colour primaries and the transfer function.
CODE_POINTS = {"AVIF": rb"(?s)colrnclx\0(.)\0(.)", "PNG": rb"(?s)\0\0\0\x04cICP(.)(.)"}
METADATA_BYTES = 1 << 16

JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
MARKER = re.compile(rb"\xff+([^\xff])")
# These markers start a frame. The three others in their range do not.
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Padding that covers a decoder's look-ahead. The two differ in every bit, and hold no marker.
FILLERS = b"\x55" * 16, b"\xaa" * 16

heif_decoder = DecoderProcess("heif", "pillow_heif")


class Heif:
    """A HEIC file's header, under the names that a Pillow image has for the same things."""

    format = "HEIF"

    def __init__(self, data: bytes) -> None:
        header, _ = heif_decoder.ask(data, decodes=False)
        self.data, self.size, self.n_frames = data, tuple(header["size"]), header["images"]
        profile = bytes.fromhex(header["profile"])
        self.info: dict[Any, Any] = {"icc_profile": profile, "cicp": header["cicp"]}

    def decoded(self) -> Image.Image:
        header, pixels = heif_decoder.ask(self.data, decodes=True)
        return Image.frombytes(header["mode"], tuple(header["size"]), pixels)


class Jpeg(JpegImagePlugin.JpegImageFile):
    """Takes the JPEGs that viewers accept and Pillow alone does not."""

    def __init__(self, data: bytes) -> None:
        self.data, at = data, _precision_offset(data)
        self.has_12_bits = data[at : at + 1] == b"\x0c"
        if self.has_12_bits:  # Pillow reads its size and metadata if the header claims 8.
            data = data[:at] + b"\x08" + data[at + 1 :]
        super().__init__(io.BytesIO(data))

    def load_read(self, read_bytes: int) -> bytes:
        return super().load_read(-1)  # The arithmetic decoder needs the whole file at once.

    def decoded(self) -> Image.Image:
        if self.has_12_bits:
            return self._through_ffmpeg()
        try:
            self.load()
        except OSError:
            # If the pixels do not depend on what follows the file, it lacks only its end marker.
            with suppress(OSError):
                first, second = map(self._followed_by, FILLERS)
                if first.tobytes() == second.tobytes():
                    return first
            raise
        return self

    def _followed_by(self, filler: bytes) -> Image.Image:
        # Without an end marker, a sequential decoder fails rather than paint missing rows grey.
        end = JPEG_END if self.info.get("progressive") else b""
        return Jpeg(self.data.removesuffix(JPEG_END[:1]) + filler + end)

    def _through_ffmpeg(self) -> Image.Image:
        av = import_av("a 12-bit JPEG")
        decoder = av.CodecContext.create("mjpeg", "r")
        most = self.width * self.height * 2 + 4096
        decoder.options = {"err_detect": "explode", "max_pixels": str(most)}
        [frame] = decoder.decode(av.Packet(self.data))
        image: Image.Image = frame.to_image().convert(self.mode)
        return image


Opened: TypeAlias = Image.Image | Heif


def decoded(image: Opened) -> Image.Image:
    """Returns the pixels as they are stored, with the file's metadata."""
    if isinstance(image, Heif | Jpeg):
        result = image.decoded()
        result.info = image.info
        return result
    image.load()
    return image


def import_av(what: str) -> Any:
    try:
        import av
    except ModuleNotFoundError as error:
        raise InputError(needs_extra(what, "media")) from error
    return av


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
def open_image(source: File) -> Iterator[Opened]:
    # Pillow's limit is global, and by default it warns of a 100-megapixel photo.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.value)
    with decoding(), open_file(source) as file:
        image = _identified(file if file.seekable() else io.BytesIO(file.read()))
        limits.require_size(*image.size)
        yield image


def _identified(file: IO[bytes]) -> Opened:
    if not (head := file.read(HEAD_BYTES)):
        raise InputError("it is empty")
    file.seek(0)
    try:
        if head.startswith(JPEG_START):
            return Jpeg(file.read())
        return _with_code_points(Image.open(file, formats=FORMATS), file)
    except (UnidentifiedImageError, SyntaxError, IndexError, TypeError, struct.error) as error:
        if head.startswith(JPEG_START):
            raise InputError(f"it is a JPEG that is damaged, or of a rare kind: {error}") from error
        if is_heif(head):  # AVIF can look like HEIF, so this comes after Pillow has failed.
            file.seek(0)
            return Heif(file.read())
    if is_pdf(head):
        raise InputError("it is a PDF, which goes in a chat's `file` part")
    if is_video(head):
        raise InputError("it is a video, which goes in a chat's `video_url` part")
    if is_audio(head):
        raise InputError(IS_AUDIO)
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


def _precision_offset(jpeg: bytes) -> int:
    """The place of the byte that gives the frame's bit depth, or 0 if there is no frame."""
    at = 2
    while found := MARKER.search(jpeg, at):
        if found[1][0] in FRAMES:
            return found.end() + 2
        at = found.end() + int.from_bytes(jpeg[found.end() : found.end() + 2])
    return 0
