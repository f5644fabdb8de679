"""One way in for images: whatever the source, upright 8-bit RGB."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from foveal.arrays import Array
from foveal.errors import InputError

# Pillow's other decoders include some that run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
FILE_TYPES = (bytes, bytearray, str, os.PathLike)  # A file's bytes, or its path.


def load_image(source: object) -> Image.Image:
    """Takes a PIL image, an array or tensor, a file's bytes, or its path."""
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        if is_array(source):
            return _upright_rgb(_from_array(to_array(source)))
        if isinstance(source, FILE_TYPES):
            file = io.BytesIO(source) if isinstance(source, bytes | bytearray) else source
            with Image.open(file, formats=FORMATS) as image:
                return _upright_rgb(image).copy()
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is not an image in one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"it cannot be read: {error}") from error
    raise InputError(f"expected a PIL image, array, bytes or path, not {type(source).__name__}")


def is_array(value: object) -> bool:
    """True of NumPy arrays and PyTorch tensors, without importing PyTorch."""
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def to_array(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    tensor = value.detach().cpu()
    return np.asarray(tensor.float() if tensor.is_floating_point() else tensor)


def _from_array(array: Array) -> Image.Image:
    channel_counts = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channel_counts:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] not in channel_counts):
        raise InputError("an image array must be 2-D, or 3-D with 1, 3 or 4 channels")
    if array.dtype != np.uint8:
        top = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
        if not ((array >= 0) & (array <= top)).all():
            raise InputError(f"the values of a {array.dtype} image must lie from 0 to {top}")
        array = np.rint(array.astype(np.float32) * (255 / top)).astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise InputError(f"it has no pixels: its size is {image.width}x{image.height}")
    image.load()
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    # Pillow would clip 16-bit grey instead of scaling it. Mode I may hold either depth.
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
