"""Tells from the clock whether draft tokens pay. No answer depends on that."""

import math

TRIAL_SHARE = 0.01  # Drafts that do not pay may still take this share of the time, as trials.
FIRST_CREDIT, MOST_CREDIT = 2, 8  # In plain steps.
PLAIN_WEIGHT, GAIN_WEIGHT = 1 / 4, 1 / 16  # Of the newest value in each running mean.


class DraftPayoff:
    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # A step's seconds without drafts, by its sequences.
        self._gain = 0.0  # The seconds that drafts have lately saved a step.
        self._credit = 0.0  # The seconds that trials may take.

    def allows(self, sequences: int) -> bool:
        return sequences in self._plain and (self._gain > 0 or self._credit > 0)

    def charge(self, seconds: float) -> None:
        """Counts the draft's reading of a prompt, which says nothing of the steps to come."""
        self._credit -= seconds

    def record_prompt(self, seconds: float) -> None:
        self._credit += TRIAL_SHARE * seconds

    def record_plain(self, sequences: int, seconds: float) -> None:
        self._credit += seconds * (TRIAL_SHARE if self._plain else FIRST_CREDIT)
        before = self._plain.get(sequences, seconds)
        self._plain[sequences] = min(seconds, before + (seconds - before) * PLAIN_WEIGHT)

    def record_drafted(self, sequences: int, accepted: int, drafting: float, step: float) -> None:
        # No plain step is timed while drafts are on, but none takes longer than this one did.
        plain = self._plain[sequences] = min(self._plain.get(sequences, step), step)
        gain = plain * (1 + accepted / sequences) - drafting - step
        # Earlier gains have paid for any loss that is not a trial's, so it leaves no debt.
        least = min(self._credit, 0) if self._gain > 0 else -math.inf
        self._credit = min(max(self._credit + gain, least), MOST_CREDIT * plain)
        self._gain += (gain - self._gain) * GAIN_WEIGHT
