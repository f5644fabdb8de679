"""Converts a file's colours to sRGB, which viewers show and models were trained on."""

import io
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from foveal.utils.arrays import Array

# The code points of ITU-T H.273, which videos, HEIC, AVIF and PNG share.
PQ, HLG, SRGB = 16, 18, 13
WHITE = 0.3127, 0.3290  # D65. Like the primaries, it is an xy chromaticity.
BT_709 = (0.64, 0.33), (0.30, 0.60), (0.15, 0.06)
WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020.
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3.
}
PAPER_WHITE_NITS = 203  # BT.2408 puts the white of ordinary video here.
HLG_PEAK_NITS, PQ_PEAK_NITS = 1000, 10_000
KNEE = 0.8  # Light above this share of paper white is compressed, so that highlights keep detail.
VIDEO_GAMMA = 2.4
TABLE_SIDE = 52  # The 3-D lookup table has a point at every fifth byte value.


class CodePoints(NamedTuple):
    primaries: int
    transfer: int

    @property
    def need_converting(self) -> bool:
        return self.primaries in WIDE_PRIMARIES or self.transfer in (PQ, HLG)


def to_srgb(image: Image.Image, info: dict[Any, Any], in_place: bool) -> Image.Image:
    """`info` is the file's metadata. An image that names no colour space is taken to be sRGB."""
    points = info.get("cicp")
    if points and CodePoints(*points).need_converting:
        return convert_code_points(image.convert("RGB"), CodePoints(*points))
    profile = info.get("icc_profile")
    if not (isinstance(profile, bytes) and profile):
        return image
    if image.mode in ("P", "YCbCr", "RGBX"):
        image, in_place = image.convert("RGB"), True
    if (transform := _transform(profile, image.mode)) is None:
        return image
    converted: Image.Image = transform.apply(
        image, image if in_place and image.mode == "RGB" else None
    )
    return converted


def convert_code_points(image: Image.Image, points: CodePoints) -> Image.Image:
    """Converts an RGB image from the space of `points` to sRGB, and tone-maps HDR."""
    return image.filter(_table(points)) if points.need_converting else image


@lru_cache(4)
def _transform(profile: bytes, mode: str) -> Any:
    """Builds an ICC transform to sRGB. Returns None if the profile is unusable or already sRGB."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # The cache is not thread-safe.
        )
    except ImageCms.PyCMSError:  # The profile is damaged, or is for another mode.
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


@lru_cache(8)
def _table(points: CodePoints) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, TABLE_SIDE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)
    source = _to_xyz(WIDE_PRIMARIES.get(points.primaries, BT_709))
    light = _light(signal, points.transfer, luminance=source[1])
    light = (light @ np.linalg.solve(_to_xyz(BT_709), source).T).clip(0)
    if points.transfer in (PQ, HLG):  # Scaling all channels alike keeps the hue.
        peak = light.max(-1, keepdims=True).clip(KNEE)
        light *= (1 - (1 - KNEE) * np.exp((KNEE - peak) / (1 - KNEE))) / peak
    light = light.clip(0, 1)
    if points.transfer == SRGB:
        signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    else:
        signal = light ** (1 / VIDEO_GAMMA)
    return ImageFilter.Color3DLUT(TABLE_SIDE, signal.astype(np.float32))


def _light(signal: Array, transfer: int, luminance: Array) -> Array:
    """Decodes a signal to linear light, where paper white is 1. The HDR curves are BT.2100's."""
    if transfer == PQ:
        root = signal ** (32 / 2523)
        share = ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        return np.asarray(share * PQ_PEAK_NITS / PAPER_WHITE_NITS)
    if transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper)
        gain = (scene @ luminance)[..., None] ** 0.2
        return np.asarray(scene * gain * HLG_PEAK_NITS / PAPER_WHITE_NITS)
    if transfer == SRGB:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return signal**VIDEO_GAMMA


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Array:
    """Returns the matrix from linear RGB to CIE XYZ. Its middle row gives luminance."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, WHITE)]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]))
