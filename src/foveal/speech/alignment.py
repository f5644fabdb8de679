"""Finds when each token was spoken, from the decoder's cross-attention, by OpenAI's method."""

import numpy as np
from numpy.typing import NDArray

from foveal.utils.arrays import Floats

MEDIAN_WIDTH = 7


def token_starts(scores: Floats, first: int) -> NDArray[np.int64]:
    """The frame at which each token from `first` on begins.

    `scores` is [token, head, frame], before the softmax. Earlier tokens count only in the norm.
    """
    attention = np.zeros(scores[first:, 0].shape, np.float32)
    for head in scores.swapaxes(0, 1):
        weights = np.exp(head - head.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        attention += _median_filtered(
            (weights[first:] - weights.mean(0)) / (weights.std(0) + 1e-12)
        )
    return warped(-attention)


def warped(costs: Floats) -> NDArray[np.int64]:
    """Dynamic time warping: the column at which the cheapest path enters each row.

    The path goes from the first corner to the last, by steps to the right, down, or both.
    """
    # A path enters a row at some column and then goes right, so a running minimum does a whole row.
    sums = np.cumsum(costs, axis=1, dtype=np.float64)
    entries, totals = np.zeros_like(sums), sums.copy()
    for row in range(1, len(costs)):
        above = totals[row - 1]
        entries[row] = np.minimum(above, np.r_[np.inf, above[:-1]]) - sums[row] + costs[row]
        totals[row] += np.minimum.accumulate(entries[row])
    starts, column = np.zeros(len(costs), np.int64), costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        starts[row] = column = int(entries[row, : column + 1].argmin())
        column -= column > 0 and totals[row - 1, column - 1] < totals[row - 1, column]
    return starts


def _median_filtered(values: Floats) -> Floats:
    """Half a bubble sort of shifted copies is several times faster than numpy's median."""
    half, frames = MEDIAN_WIDTH // 2, values.shape[1]
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    rest = [padded[:, shift : shift + frames] for shift in range(MEDIAN_WIDTH)]
    for _ in range(half + 1):
        largest = rest.pop()
        for place, each in enumerate(rest):
            rest[place], largest = np.minimum(each, largest), np.maximum(each, largest)
    return largest
