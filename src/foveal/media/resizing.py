"""The steps of resizing that Pillow has no single call for."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from foveal.utils import system
from foveal.utils.arrays import Array, Floats

Size = tuple[int, int]  # Width, height.

MAX_UNCROPPED_PIXELS = 1 << 26
MAX_TILES = 100
BAND_PIXELS = 1 << 19  # Fewer are not worth a thread.
# A pixel's aspect ratio is ignored outside this range: below, it is invisible, and above, wrong.
MIN_PIXEL_ASPECT, MAX_PIXEL_ASPECT = 1.02, 4.5


def resize(image: Image.Image, size: Size, resampling: Image.Resampling) -> Image.Image:
    """Gives Pillow's very pixels, but shares a large RGB image among threads.

    Pillow resizes along one axis and then the other, so each pass can be cut into bands.
    """
    threads = min(system.usable_cores(), max(math.prod(image.size), math.prod(size)) // BAND_PIXELS)
    is_plain = image.mode == "RGB" and _resizes_rows_first(image.size, size)
    if threads < 2 or not is_plain or resampling == Image.Resampling.NEAREST:
        return image.resize(size, resampling)
    image.load()
    with ThreadPoolExecutor(threads, "foveal-resize") as pool:
        for axis in (axis for axis in (0, 1) if size[axis] != image.size[axis]):
            image = _resize_axis(image, axis, size[axis], resampling, pool, threads)
    return image


def _resizes_rows_first(old: Size, new: Size) -> bool:
    """By version, Pillow starts on the columns if they are very long, or shrink far more."""
    return old[1] <= 100 * old[0] and old[1] - new[1] <= max(0, 2 * (old[0] - new[0]))


def _resize_axis(
    image: Image.Image,
    axis: int,
    length: int,
    resampling: Image.Resampling,
    pool: ThreadPoolExecutor,
    threads: int,
) -> Image.Image:
    def pair(along: int, across: int) -> Size:
        return (across, along) if axis else (along, across)

    old, breadth = image.size[axis], image.size[1 - axis]
    result, step = Image.new("RGB", pair(length, breadth), None), -(-breadth // threads)

    def resize_band(start: int) -> None:
        end = min(start + step, breadth)
        band = image.crop((*pair(0, start), *pair(old, end)))
        result.paste(band.resize(pair(length, end - start), resampling), pair(0, start))

    list(pool.map(resize_band, range(0, breadth, step)))
    return result


def with_square_pixels(size: Size, aspect: float) -> Size:
    """`aspect` is a pixel's width over its height. The coarser side grows, so no detail is lost."""
    if not MIN_PIXEL_ASPECT < max(aspect, 1 / aspect) <= MAX_PIXEL_ASPECT:
        return size
    return round(size[0] * max(aspect, 1)), round(size[1] * max(1 / aspect, 1))


def padded_size(size: Size, max_aspect: float) -> Size:
    shortest = math.ceil(max(size) / max_aspect)
    return max(size[0], shortest), max(size[1], shortest)


def pad_to_aspect(image: Image.Image, max_aspect: float) -> Image.Image:
    """Adds white below or to the right, so that coordinates keep their meaning."""
    if (size := padded_size(image.size, max_aspect)) == image.size:
        return image
    # A long strip would grow to gigabytes, only to be shrunk afterwards.
    if math.prod(size) > max(MAX_UNCROPPED_PIXELS, 2 * math.prod(image.size)):
        image = image.reduce(math.ceil(math.sqrt(math.prod(size) / MAX_UNCROPPED_PIXELS)))
        size = padded_size(image.size, max_aspect)
    padded = Image.new("RGB", size, "white")
    padded.paste(image)
    return padded


def resize_and_crop(
    image: Image.Image, size: Size, side: int, resampling: Image.Resampling
) -> Image.Image:
    """Resizes the image to `size`, and returns the central square of `side` pixels."""
    left, top = (size[0] - side) // 2, (size[1] - side) // 2
    if math.prod(size) <= MAX_UNCROPPED_PIXELS:
        return resize(image, size, resampling).crop((left, top, left + side, top + side))
    # A thin strip would grow to gigabytes. Resizing just its middle can round differently.
    x, y = image.width / size[0], image.height / size[1]
    box = (
        left * x,
        top * y,
        min((left + side) * x, image.width),
        min((top + side) * y, image.height),
    )
    return image.resize((side, side), resampling, box)


def fit_area(
    size: Size, cell: int, least: int, most: float, frames: int = 1, thinnest: int = 0
) -> Size:
    """Rounds a size to whole cells, and rescales it if the frames' area is beyond a limit."""
    columns, rows = (max(round(side / cell), thinnest) for side in size)
    if frames * columns * rows * cell**2 > most:
        shrink = math.sqrt(frames * math.prod(size) / most)
        columns, rows = (max(1, math.floor(side / shrink / cell)) for side in size)
    elif frames * columns * rows * cell**2 < least:
        grow = math.sqrt(least / (frames * math.prod(size)))
        columns, rows = (math.ceil(side * grow / cell) for side in size)
    return columns * cell, rows * cell


def nearest_grid(
    size: Size, tile: int, least: int, most: int, longest: int = MAX_TILES
) -> tuple[int, int]:
    """The rows and columns of `least` to `most` tiles that are nearest an image's shape.

    Of grids that are equally near, the largest wins that has under twice the image's area.
    """

    def rank(grid: tuple[int, int]) -> tuple[float, int]:
        tiles = math.prod(grid)
        is_filled = tiles * tile**2 < 2 * math.prod(size)
        return abs(size[0] / size[1] - grid[1] / grid[0]), -tiles if is_filled else tiles

    grids = ((y, x) for x in range(1, most + 1) for y in range(-(-least // x), most // x + 1))
    return min((grid for grid in grids if max(grid) <= longest), key=rank, default=(1, 1))


def tiles_of(
    image: Image.Image, grid: tuple[int, int], tile: int, resampling: Image.Resampling
) -> list[Array]:
    rows, columns = grid
    return cut_tiles(np.asarray(resize(image, (columns * tile, rows * tile), resampling)), *grid)


def cut_tiles(pixels: Array, rows: int, columns: int) -> list[Array]:
    """Cuts [..., height, width, channel] into equal tiles, and lists them row by row."""
    return [tile for band in np.split(pixels, rows, -3) for tile in np.split(band, columns, -2)]


def cubic_without_antialiasing(image: Image.Image, size: Size) -> Floats:
    """OpenCV's INTER_CUBIC on floats: four taps at any scale, and no rounding or clipping."""
    pixels: Array = np.asarray(image)
    for axis, count in ((0, size[1]), (1, size[0])):
        length = pixels.shape[axis]
        centres = (np.arange(count) + 0.5) * (length / count) - 0.5
        taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
        weights = _keys_kernel(np.abs(taps - centres)).astype(np.float32)
        shape = (-1, 1, 1)[: 3 - axis]
        first, *rest = (
            pixels.take(tap, axis, mode="clip") * weight.reshape(shape)
            for tap, weight in zip(taps, weights, strict=True)
        )
        pixels = sum(rest, first)
    return pixels


def _keys_kernel(distance: Array, a: float = -0.75) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)
