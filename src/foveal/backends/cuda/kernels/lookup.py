"""A table of sixteen 16-bit values as PTX, which looks codes up without touching memory.

`prmt` picks four of eight bytes, by the four nibbles of a selector. So the table is cut into the
low and the high bytes of its values, each of those into two eights, and a code's top bit then picks
between the two results. That is 21 instructions for 8 weights.
"""

from collections.abc import Sequence

import torch


def lookup_ptx(table: Sequence[float], dtype: torch.dtype) -> str:
    """Returns PTX that decodes 4 bytes in $4: low nibbles to $0 and $1, high to $2 and $3."""
    planes = torch.tensor(table).to(dtype).view(torch.uint8).view(16, 2).T
    words = planes.contiguous().view(torch.uint32).tolist()
    lines = [
        ".reg .b32 index, top, under, over, lows, highs",
        "and.b32 index, $4, 0x77777777",
        "shr.u32 top, $4, 1",
        "and.b32 top, top, 0x44444444",
        "or.b32 top, top, 0x32103210",
    ]
    for half in range(2):
        if half:
            lines += ["shr.u32 index, index, 16", "shr.u32 top, top, 16"]
        for plane, (a, b, c, d) in zip(("lows", "highs"), words, strict=True):
            lines += [
                f"prmt.b32 under, {a:#x}, {b:#x}, index",
                f"prmt.b32 over, {c:#x}, {d:#x}, index",
                f"prmt.b32 {plane}, under, over, top",
            ]
        lines += [
            f"prmt.b32 ${half}, lows, highs, 0x6240",
            f"prmt.b32 ${half + 2}, lows, highs, 0x7351",
        ]
    return "{ " + "; ".join(lines) + "; }"
