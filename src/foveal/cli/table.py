"""The tables of `foveal list` and `foveal ps`, and the models to suggest."""

from collections.abc import Collection, Sequence

from foveal.hub.names import SUGGESTIONS


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """A name may come from a file or a server, and must not drive the terminal."""
    cells = [["".join(filter(str.isprintable, cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def suggestions(have: Collection[str], memory_bytes: int) -> str:
    """Models that would fit, and are not here yet."""
    repositories = {name.partition(":")[0] for name in have}
    return table(
        [
            (each.name, f"{each.gigabytes} GB", each.purpose)
            for each in SUGGESTIONS
            if each.name not in repositories and each.gigabytes * 1e9 <= memory_bytes
        ],
        indent="  ",
    )
