"""Opens an image file by its content. No pixel is decoded until its size has been checked."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TypeAlias

from PIL import Image, UnidentifiedImageError

from foveal.errors import InputError
from foveal.media import limits
from foveal.media.decoding import jpeg
from foveal.media.kinds import HEAD_BYTES, NO_AUDIO, is_audio, is_heif, is_pdf, is_text, is_video

File: TypeAlias = bytes | bytearray | str | os.PathLike[str]
FILE_TYPES = (bytes, bytearray, str, os.PathLike)  # A file's bytes, or its path.

# Only these are opened, since some of Pillow's other decoders run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# Pillow ignores these boxes, which name the colour primaries and the transfer function.
CODE_POINTS = {"AVIF": rb"(?s)colrnclx\0(.)\0(.)", "PNG": rb"(?s)\0\0\0\x04cICP(.)(.)"}
METADATA_BYTES = 1 << 16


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
        if head.startswith(jpeg.START):
            return jpeg.open_jpeg(file)
        return _with_code_points(Image.open(file, formats=FORMATS), file)
    except (UnidentifiedImageError, SyntaxError, IndexError, TypeError, struct.error) as error:
        if head.startswith(jpeg.START):
            raise InputError(f"it is a JPEG that is damaged, or of a rare kind: {error}") from error
        if is_heif(head):  # AVIF can look like HEIF, so this comes after Pillow has failed.
            from foveal.media.decoding.heif import HeifImage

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
