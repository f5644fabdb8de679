"""Loads an image from any source as a viewer would show it: upright, and in 8-bit sRGB."""

import hashlib
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from foveal.errors import InputError
from foveal.media import limits
from foveal.media.decoding.colour import to_srgb
from foveal.media.decoding.image_file import FILE_TYPES, Opened, decoded, decoding, open_image
from foveal.media.resizing import Size, with_square_pixels
from foveal.utils.arrays import Array

# What undoes each EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Where Pillow puts the pixels per unit, across and down, for one format or another.
DENSITY_KEYS = ("dpi", "resolution", "aspect", "jfif_density")
_IMAGE_LOCKS = [threading.RLock() for _ in range(61)]
BAND_PIXELS = 1 << 20


def exclusive(source: object) -> AbstractContextManager[object]:
    """Locks a caller's PIL image: prompts may share it, but two threads cannot read its file."""
    is_shared = isinstance(source, ImageFile.ImageFile)
    return _IMAGE_LOCKS[id(source) % len(_IMAGE_LOCKS)] if is_shared else nullcontext()


def load_image(source: object) -> Image.Image:
    """Takes a PIL image, an array or tensor, a file's bytes, or its path."""
    if isinstance(source, FILE_TYPES):
        with open_image(source) as image:
            return as_shown(image, is_ours=True)
    with decoding(), exclusive(source):
        if isinstance(source, Image.Image):
            return as_shown(source)
        if is_array(source):
            return as_shown(_from_array(to_array(source)))
    raise InputError(f"expected a PIL image, array, bytes or path, not {type(source).__name__}")


def pixel_digest(image: Image.Image) -> bytes:
    """Hashes the pixels band by band, since `tobytes` on a whole photo would triple its memory."""
    digest = hashlib.blake2b(repr(image.size).encode())
    rows = BAND_PIXELS // image.width + 1
    for top in range(0, image.height, rows):
        digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    return digest.digest()


def is_array(value: object) -> bool:
    """Whether this is a NumPy array or a PyTorch tensor. PyTorch is not imported to find out."""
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
    limits.require_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        is_deep = array.dtype.str[1:] == "u2"  # It is uint16, in either byte order.
        top = 1 if array.dtype.kind in "fb" else 65535 if is_deep else 255
        if not ((array >= 0) & (array <= top)).all():
            raise InputError(f"the values of a {array.dtype} image must lie from 0 to {top}")
        array = np.rint(array.astype(np.float32) * (255 / top)).astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def as_shown(opened: Opened, is_ours: bool = False) -> Image.Image:
    """Makes an image upright and sRGB. With `is_ours` it may work in place, which saves a copy."""
    width, height = opened.size
    if not (width and height):
        raise InputError(f"it has no pixels: its size is {width}x{height}")
    limits.require_size(width, height)
    limits.require_size(*(size := square_size(opened)))
    image = decoded(opened)  # This turns a TIFF upright already, and drops its tag.
    result, turn = _rgb(image, is_ours), _turn(image)
    if result.size != size:
        result = result.resize(size, Image.Resampling.BICUBIC)
    if turn is not None:
        result = result.transpose(turn)
    if is_ours or result is not image:
        # With its metadata, loading the result would rotate and convert it again. A WebP image
        # cannot be used without its timestamp.
        result.info = {key: value for key, value in result.info.items() if key == "timestamp"}
    return result


def square_size(image: Opened) -> Size:
    """Returns the image's size once its pixels are stretched square. A fax's are not square."""
    # Only a file's own resolution counts: an edited copy inherits one that may no longer hold.
    density = next(filter(None, map(image.info.get, DENSITY_KEYS)), None)
    if not (image.format and isinstance(density, tuple) and len(density) == 2 and all(density)):
        return image.size
    aspect = float(density[1]) / float(density[0])
    # Pillow gives a TIFF's upright size, but the resolution of its unrotated rows.
    is_sideways = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation, 1) in range(5, 9)
    return with_square_pixels(image.size, 1 / aspect if is_sideways else aspect)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Reads the EXIF orientation. Pillow's `exif_transpose` fails if any other tag is broken."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whatever is wrong with its metadata.
        return None


def _rgb(image: Image.Image, is_ours: bool) -> Image.Image:
    info, alpha = image.info, None
    if image.mode[0] in "IF":
        image = _eight_bit_grey(image)
    if image.has_transparency_data:
        is_grey = image.mode[0] == "L"
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        alpha, is_ours = image.getchannel("A"), True
        image = image.convert("L" if is_grey else "RGB")
    image = to_srgb(image, info, in_place=is_ours)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is None:
        return image
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Scales a deep grey image to 8 bits. Pillow's `convert` would clip the values instead."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    [bits] = tags.get(ExifTags.Base.BitsPerSample, [None])
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        white = 4095 if bits == 12 else 65535
    else:  # Modes I and F may hold any depth.
        values = np.nan_to_num(values, posinf=0)
        depths = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        brightest = values.max()
        white = next((depth for depth in depths if brightest <= depth), brightest)
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    grey = np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
