"""Makes an item of each page of a document."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

from foveal.batch.digests import stand_in
from foveal.batch.items import BatchItem
from foveal.batch.parts import head_of
from foveal.errors import InputError
from foveal.media.documents import split_pages
from foveal.media.kinds import has_pages


def page_ranges(text: str) -> list[range]:
    """Reads pages as a print dialog does: 3-7, or 1,4,10-."""
    ranges = [*map(_range, text.replace(" ", "").replace("\u2013", "-").split(","))]
    if not all(ranges):
        raise InputError(f"pages must be like 3-7 or 1,4,10-, counted from 1, not {text[:80]!r}")
    return ranges


def by_page(
    item: BatchItem, chosen: str | None, dpi: int | None, earlier: Container[str]
) -> Iterator[BatchItem]:
    """An item with no document stays as it is. One that cannot be split gets a problem.

    A page whose id is among the `earlier` ones stays an item, whichever are chosen now.
    """
    ranges = page_ranges(chosen or "1-")
    try:
        heads = [head_of(source) for _, source in item.media]
        has_url = any(role == "file" and isinstance(source, str) for role, source in item.media)
        if item.problem or not (has_url or any(map(has_pages, heads))):
            yield item
            return
        if has_url or len(heads) > 1:
            raise InputError("to go page by page, an item must have one document, in a local file")
        source, number = item.media[0][1], 0
        file = source if isinstance(source, Path) else bytes(source)
        file_digest = stand_in(file)
        for number, page in enumerate(split_pages(file, heads[0], dpi), 1):
            id_, place = f"{item.id}#page={number}", f"{item.place}, page {number}"
            if any(number in each for each in ranges) or id_ in earlier:
                part = replace(
                    item, id=id_, place=place, size=0, media=[("file", page)], page=number
                )
                part.digest = item.digest_with([[file_digest, page.index]])
                yield part
        if number < min(each.start for each in ranges):
            raise InputError(f"it has {number} page(s), and so none of {chosen or 'any'}")
    except InputError as error:
        yield replace(item, problem=str(error))


def _range(text: str) -> range:
    if not (found := re.fullmatch(r"([1-9]\d{0,8})(-([1-9]\d{0,8})?)?", text)):
        return range(0)
    first, dash, last = found.groups()
    return range(int(first), int(last or (1 << 30 if dash else first)) + 1)
