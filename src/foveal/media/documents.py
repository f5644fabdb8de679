"""A PDF or a TIFF as its pages, and any other image as one. A page is decoded in its turn."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from PIL import ExifTags, Image

from foveal.errors import InputError
from foveal.media.image_file import open_image
from foveal.media.images import load_image
from foveal.media.kinds import is_pdf
from foveal.media.limits import PAGES

THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.


@dataclass(frozen=True)
class Page:
    load: Callable[[], Image.Image]  # Upright and RGB.


def pages_of(data: bytes) -> list[Page]:
    if is_pdf(data):
        from foveal.media.pdf import count_pages, draw_page

        PAGES.require(count := count_pages(data), f"it has {count} pages")
        return [Page(partial(draw_page, data, number)) for number in range(count)]
    with open_image(data) as image:
        if image.format != "TIFF":
            return [Page(partial(load_image, data))]
        return [Page(partial(_tiff_page, data, number)) for number in _tiff_frames(image)]


def _tiff_frames(image: Image.Image) -> list[int]:
    frames = []
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            break
        except (TypeError, SyntaxError, ValueError) as error:
            raise InputError(f"it is cut off or damaged at page {number + 1}: {error}") from error
        PAGES.require(number + 1, f"it has over {number} pages")
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            frames.append(number)
    return frames or [0]


def _tiff_page(data: bytes, number: int) -> Image.Image:
    with open_image(data) as image:
        image.seek(number)
        return load_image(image)
