"""Keeps steps short while somebody is reading a stream.

No logit depends on how the work is cut, so the cuts can follow the clock.
"""

import math

STEP_SECONDS = 0.35
DECODER_SECONDS = 0.25
FIRST_ROWS = 16
MIN_PREFILL_TOKENS = 4


class StepBudget:
    def __init__(self) -> None:
        self._rows = FIRST_ROWS  # This many tokens fit in a step.
        self._quickest = math.inf  # About the time that it takes to read the weights.
        self._latest = 0.0

    @property
    def tower_seconds(self) -> float:
        """The tower gets the time that the decoder leaves, and at least a fifth of a step."""
        return max(STEP_SECONDS - self._latest, self._latest / 4)

    def prefill_tokens(self, running: int) -> int:
        """Prompts get half of a step's rows at least, or many streams would starve them."""
        return max(self._rows - running, running, MIN_PREFILL_TOKENS)

    def record(self, rows: int, seconds: float) -> None:
        self._latest, self._quickest = seconds, min(self._quickest, seconds)
        goal = max(DECODER_SECONDS, 1.25 * self._quickest)
        fitting = int(rows * goal / max(seconds, 1e-6))
        # A small step pays for all the weights, so it cannot show that a larger one is too slow.
        if seconds > goal or fitting > self._rows:
            self._rows = fitting
