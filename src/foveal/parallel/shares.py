"""Which features and heads each tensor-parallel rank holds. Counts need not divide evenly."""

from typing import NamedTuple

# A cut at a multiple of this falls between panels, and between blocks of quantized weights.
GRAIN = 64


class HeadShare(NamedTuple):
    query: range
    kv: range
    most_kv: int  # The KV heads of the rank that has the most.
    # With more ranks than heads, a spare rank repeats a head to run the same ops, but adds zero.
    is_spare: bool = False


def share(count: int, rank: int, size: int) -> range:
    """Returns a rank's part of `count` items. Earlier ranks take the remainder."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def feature_share(count: int, rank: int, size: int) -> range:
    grain = GRAIN if count >= 2 * GRAIN * size else 1
    grains = share(-(-count // grain), rank, size)
    return range(grains.start * grain, min(grains.stop * grain, count))


def head_share(query: int, kv: int, rank: int, size: int) -> HeadShare:
    """Gives a rank whole KV heads. If there are too few, ranks share one and split its queries."""
    group = query // kv
    if kv >= size:
        own = share(kv, rank, size)
        return HeadShare(range(own.start * group, own.stop * group), own, -(-kv // size))
    head, ranks = next((h, r) for h in range(kv) if rank in (r := share(size, h, kv)))
    own, first = share(group, rank - ranks.start, len(ranks)), head * group
    queries = range(first + own.start, first + own.stop) or range(first, first + 1)
    return HeadShare(queries, range(head, head + 1), 1, is_spare=not own)
