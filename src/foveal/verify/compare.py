"""Compares each stage of the two runs, and reports where it first differs."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from foveal.utils.arrays import Array, Floats
from foveal.verify.ours import Trace

PIXEL_TOLERANCE = 1e-4  # A difference of one byte value is at least 4e-3.
EMBEDDING_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
LOGPROB_TOLERANCE = {"float32": 5e-3, "bfloat16": 0.5}


class Finding(NamedTuple):
    stage: str
    agrees: bool | None  # None for a plain remark.
    detail: str


def token_ids(ours: Trace, theirs: Sequence[int], spell: Callable[[int], str]) -> Finding:
    for place, pair in enumerate(zip_longest(ours.prompt_ids, theirs)):
        if pair[0] != pair[1]:
            own, other = ("the end" if id_ is None else f"{id_} {spell(id_)!r}" for id_ in pair)
            detail = f"first at token {place}: Foveal has {own}, transformers {other}"
            return Finding("token ids", False, detail)
    return Finding("token ids", True, f"{len(theirs)} tokens")


def pixels(ours: Sequence[Floats], theirs: Sequence[Floats]) -> Finding:
    if [view.shape for view in ours] != [view.shape for view in theirs]:
        own, other = (
            ", ".join(f"{v.shape[1]}x{v.shape[0]}" for v in views) for views in (ours, theirs)
        )
        return Finding("pixels", False, f"Foveal has views of {own}, transformers of {other}")
    errors = [np.abs(own - other).max(axis=2) for own, other in zip(ours, theirs, strict=True)]

    def place(index: int) -> str:
        starts = np.cumsum([0, *(each.size for each in errors)])
        view = int(np.searchsorted(starts, index, side="right")) - 1
        y, x = divmod(index - starts[view], errors[view].shape[1])
        return f"view {view}, x={x}, y={y}"

    flat = np.concatenate([each.ravel() for each in errors])
    return _judge("pixels", flat, PIXEL_TOLERANCE, f"{len(ours)} view(s)", place)


def embeddings(ours: Floats, theirs: Floats, dtype: str) -> Finding:
    """Compares by each embedding's distance, relative to the mean norm of the reference's."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1).mean()
    tolerance, count = EMBEDDING_TOLERANCE[dtype], f"{len(ours)} embeddings"
    return _judge("image embeddings", errors, tolerance, count, "embedding {}".format)


def logprobs(ours: Trace, theirs: Floats, dtype: str) -> Finding:
    """Compares each position by its mean error over the next token and the likeliest ones."""
    errors = np.array(
        [
            np.abs(row[list(own)] - list(own.values())).mean()
            for own, row in zip(ours.logprobs.values(), theirs, strict=True)
        ]
    )

    def place(index: int) -> str:
        token = list(ours.logprobs)[index] + 1
        return f"token {token}, in the {'prompt' if token < len(ours.prompt_ids) else 'answer'}"

    return _judge("logprobs", errors, LOGPROB_TOLERANCE[dtype], f"{len(errors)} tokens", place)


def _judge(
    stage: str, errors: Array, tolerance: float, count: str, place: Callable[[int], str]
) -> Finding:
    detail = f"{count}, largest error {errors.max():.2g} of {tolerance:g} allowed"
    detail += f", mean {errors.mean():.2g}"
    parted = np.flatnonzero(~(errors <= tolerance))  # NaN counts as a difference too.
    if len(parted):
        return Finding(stage, False, f"first at {place(int(parted[0]))}; {detail}")
    return Finding(stage, True, detail)
