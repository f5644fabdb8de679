"""How a Triton program finds its sequence, and how a position finds its slot in the KV cache.

`sequences` is the table that `Paging` describes. Its padding entries come last, and have no rows.
"""

import triton
import triton.language as tl

from foveal.backends import ops

BLOCK_TOKENS = tl.constexpr(ops.BLOCK_TOKENS)
SEARCHED_AT_ONCE = tl.constexpr(128)


def tile_count(rows: int, sequences: int, tokens: int) -> int:
    """Bounds the number of tiles of `tokens` rows, for any split of the rows into sequences."""
    return rows if tokens == 1 else rows // tokens + sequences


@triton.jit
def find_sequence(
    sequences: tl.tensor, count: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the entry of a tile's sequence, and how many of its rows are in earlier tiles."""
    begun = 0
    for start in range(0, count, SEARCHED_AT_ONCE):
        each = start + tl.arange(0, SEARCHED_AT_ONCE)
        firsts = tl.load(sequences + 4 * each, each < count, 0)
        is_live = tl.load(sequences + 4 * each + 1, each < count, 0) > 0
        begun += tl.sum((is_live & (_first_tile(firsts, each, TOKENS) <= tile)).to(tl.int32), 0)
    number = tl.maximum(begun - 1, 0)
    entry = sequences + 4 * number
    return entry, (tile - _first_tile(tl.load(entry), number, TOKENS)) * TOKENS


@triton.jit
def read_entry(entry: tl.tensor, done: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the first row, the row count and the first position of what follows `done` rows of a
    sequence, and the sequence's first block. An empty tile's count is zero or negative."""
    first, rows, length = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return first + done, rows - done, length - rows + done, tl.load(entry + 3)


@triton.jit
def find_slots(blocks: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    block = tl.load(blocks + positions // BLOCK_TOKENS, live, 0)
    return block.to(tl.int64) * BLOCK_TOKENS + positions % BLOCK_TOKENS


@triton.jit
def _first_tile(first_row: tl.tensor, number: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Numbers a sequence's first tile, leaving room for a partial tile in each earlier one."""
    tile = first_row // TOKENS
    if TOKENS > 1:
        tile += number
    return tile
