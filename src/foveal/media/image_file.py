"""Opens an image file by its content. No pixel is decoded until its size has been checked."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TypeAlias

from PIL import Image, UnidentifiedImageError

from foveal.errors import InputError
from foveal.media import limits
from foveal.media.kinds import HEAD_BYTES, is_heif, is_pdf, is_video

File: TypeAlias = bytes | bytearray | str | os.PathLike[str]
FILE_TYPES = (bytes, bytearray, str, os.PathLike)  # A file's bytes, or its path.

# Pillow's other decoders include some that run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def open_file(source: File) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(source) if isinstance(source, bytes | bytearray) else open(source, "rb")


@contextmanager
def decoding() -> Iterator[None]:
    """Blames the file for whatever goes wrong."""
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
    # Pillow has one limit for the process, and warns of a 100-megapixel photo by default.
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
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if is_heif(head):  # Only now, when it is known not to be AVIF.
            from foveal.media.heif import HeifImage

            file.seek(0)
            return HeifImage(file.read())
    if is_pdf(head):
        raise InputError("it is a PDF, which goes in a chat's `file` part")
    if is_video(head):
        raise InputError("it is a video, which goes in a chat's `video_url` part")
    raise InputError(f"it is not an image in one of {', '.join(FORMATS)}, HEIC, or it is damaged")
