"""What the judge learns as it goes: how often drafts are right, and how long steps take."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

PRIOR_TRIALS = 8  # A prior weighs as much as this many trials.
KEPT_PER_TRIAL = 0.99

# The variances of a logarithm of time: in one step's, and in the drift between two steps.
NOISE, LEVEL_DRIFT, SLOPE_DRIFT = 0.05**2, 0.03**2, 0.003**2
LEVEL_JUMP = 0.3**2  # When other sequences run.
FIRST_SLOPE_VARIANCE, SLOPE_CORRELATION = 0.25**2, 0.7
MOST_DEVIATIONS = 2.5  # A step that is further off has more likely lost its core than shown a cost.
LEAST_SLOPE = 0.01
KNEE_ROWS = 10  # Until steps are timed, arithmetic is taken to cost as much as memory from here on.


class Kind(NamedTuple):
    """Draft tokens that are about equally likely to be right, if those before them are."""

    source: str
    level: int
    prior: float


class Acceptance:
    """The chance of each kind of draft token. It starts from a prior, and follows the trials."""

    def __init__(self, prior: Callable[[Kind], float] = attrgetter("prior")) -> None:
        self._prior = prior
        self._counts: dict[Kind, tuple[float, float]] = {}

    def __call__(self, kind: Kind) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + PRIOR_TRIALS * self._prior(kind)) / (trials + PRIOR_TRIALS)

    def record(self, kind: Kind, is_right: bool) -> None:
        hits, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = hits * KEPT_PER_TRIAL + is_right, trials * KEPT_PER_TRIAL + 1

    def fade(self, share: float) -> None:
        """Keeps this share of the evidence, so that what has failed is tried again in time."""
        self._counts = {k: (h * share, t * share) for k, (h, t) in self._counts.items()}


class StepTimes:
    """A step's time by its rows, which `seconds[rows]` gives.

    Its logarithm is a level, plus a slope for each doubling of the rows. The level moves with the
    contexts and the machine's load, and the slopes belong to the model and its kernels. A Kalman
    filter tells the two apart.
    """

    def __init__(self, most_rows: int, first_guess: float | None = None) -> None:
        """The guess is for one row. With none, `seconds` means nothing until a step is timed."""
        knots = np.arange(max(1, most_rows - 1).bit_length() + 1)
        doublings = np.log2(np.arange(most_rows + 1).clip(1))[:, None] - knots[:-1]
        self._terms = np.insert(doublings.clip(0, 1), 0, 1, axis=1)
        slopes = np.diff(np.log(np.hypot(KNEE_ROWS, 2.0**knots))).clip(LEAST_SLOPE)
        self._state = np.array([math.log(first_guess or 1), *slopes])
        self._variance = FIRST_SLOPE_VARIANCE * SLOPE_CORRELATION ** abs(knots[:, None] - knots)
        self._variance[0] = self._variance[:, 0] = 0
        self._variance[0, 0] = LEVEL_JUMP if first_guess else 100
        self._first = self._state.copy(), self._variance.copy()
        self._guessed = slice(0 if first_guess else 1, None)
        self._drift = np.diag([LEVEL_DRIFT, *[SLOPE_DRIFT] * len(slopes)])
        self._tabulate()

    def expect_jump(self) -> None:
        self._variance[0, 0] += LEVEL_JUMP

    def fade(self, share: float) -> None:
        """Goes a part of the way back to its guesses, so that what seemed slow is tried again."""
        own, (state, variance) = self._guessed, self._first
        self._state[own] += (1 - share) * (state[own] - self._state[own])
        self._variance[own] *= share
        self._variance[:, own] *= share
        self._variance[own, own] += (1 - share**2) * variance[own, own]
        self._tabulate()

    def record(self, rows: int, seconds: float) -> None:
        spread = self._variance @ self._terms[rows]
        variance = float(spread @ self._terms[rows]) + NOISE
        error = math.log(max(seconds, 1e-9) / self.seconds[rows])
        # A step cannot be quick by accident, so only a slow one is doubted.
        surprise = min(error, MOST_DEVIATIONS * math.sqrt(variance))
        self._state += spread * (surprise / variance)
        np.maximum(self._state[1:], LEAST_SLOPE, out=self._state[1:])
        self._variance += self._drift - spread[:, None] * (spread / variance)
        self._tabulate()

    def _tabulate(self) -> None:
        self.seconds: list[float] = np.exp(self._terms @ self._state).tolist()
