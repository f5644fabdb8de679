"""Packs a recording's speech into windows that a model can hear at once, and cuts in pauses.

A window leaves out the middle of each long pause. The model then has no silence to invent words
for, and no encoder's work is spent on it.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveal.speech.voice import ACTIVE, FRAME_SECONDS, Frame, around, frames_of, speech_in
from foveal.utils.arrays import Floats

LONG_PAUSE = round(30 / FRAME_SECONDS)  # The frames of a pause that ends a window, however short.
FEWEST_ACTIVE = 5  # No word is shorter than these frames, so a window with fewer holds a noise.
SMOOTHING = 3  # The frames to each side of a cut that count, to tell a pause from a consonant.
# A cut's cost is its loudness in decibels, plus this for each second by which it leaves the window
# short. Nothing counts as quieter than the floor, below the window's usual level.
SECOND_COST, FLOOR = 2, 30


@dataclass(frozen=True)
class Window:
    """Each array has a row for each frame."""

    numbers: NDArray[np.int64]  # The frames' places in the recording.
    samples: Floats
    rises: Floats  # In decibels above the noise.
    voices: Floats  # How sure the detector is of speech.

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Window":
        numbers, samples, rises, _, voices = map(np.array, zip(*frames, strict=True))
        return cls(numbers, samples, rises, voices)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, frames: slice) -> "Window":
        return Window(*(rows[frames] for rows in vars(self).values()))

    @property
    def seconds(self) -> float:
        return len(self) * FRAME_SECONDS

    @property
    def active_seconds(self) -> float:
        return int((self.rises >= ACTIVE).sum()) * FRAME_SECONDS

    @property
    def start(self) -> float:
        """In seconds of the recording, as is `end`."""
        return round(int(self.numbers[0]) * FRAME_SECONDS, 3)

    @property
    def end(self) -> float:
        return round(int(self.numbers[-1] + 1) * FRAME_SECONDS, 3)

    def halves(self) -> list["Window"]:
        cut = self.quietest(len(self) // 3, len(self) * 2 // 3, 0)
        return [self[:cut], self[cut:]]

    def quietest(self, first: int, last: int, second_cost: float) -> int:
        """The best frame to cut before, from `first` to `last`."""
        decibels = 10 * np.log10(
            around(np.square(self.samples).mean(1), SMOOTHING, np.mean) + 1e-12
        )
        cost = np.maximum(decibels, np.median(decibels) - FLOOR)
        cost -= second_cost * FRAME_SECONDS * np.arange(len(self))
        return first + int(cost[first : last + 1].argmin())

    def placed(self, start: float, end: float) -> tuple[float, float]:
        """Moves a word from the window's clock to the recording's, and trims the pauses off it.

        An alignment gives every frame to some word, so a word may reach across a pause. It is
        then the side with more speech.
        """
        first = min(int(start / FRAME_SECONDS), len(self) - 1)
        frames = np.arange(first, np.clip(math.ceil(end / FRAME_SECONDS), first + 1, len(self)))
        runs = np.split(frames, np.flatnonzero(np.diff(self.numbers[frames]) > 1) + 1)
        run = max(runs, key=lambda run: self.rises[run].sum())
        if len(active := run[self.rises[run] >= ACTIVE]):
            run = active
        left_out = int(self.numbers[run[0]] - run[0]) * FRAME_SECONDS
        low, high = int(run[0]) * FRAME_SECONDS, int(run[-1] + 1) * FRAME_SECONDS
        start, end = (round(left_out + min(max(each, low), high), 3) for each in (start, end))
        return start, end


class Cutter:
    """Reads a recording once, from its start, and holds little more than one window of it."""

    def __init__(self, blocks: Iterable[Floats], seconds: float, keeps_all: bool = False) -> None:
        """`seconds` is the longest window. With `keeps_all`, what is not speech is heard too."""
        self._frames = frames_of(blocks) if keeps_all else speech_in(frames_of(blocks))
        self._most, self._keeps_all = int(seconds / FRAME_SECONDS), keeps_all
        # A cut leaves at least this many frames after it, since a scrap's language is a guess.
        self._fewest = self._most // 4
        self._kept: list[Frame] = []
        self._ready = deque[Window]()
        self._failure: Exception | None = None
        self._read = 0.0  # The frames that have been read, or infinity after the last.

    def before(self, seconds: float = math.inf) -> Iterator[Window]:
        """Yields the next windows, up to the first that begins at this time or later."""
        limit = seconds / FRAME_SECONDS
        while True:
            if self._ready and self._ready[0].numbers[0] < limit:
                yield self._ready.popleft()
            elif self._ready or (self._kept[0].number if self._kept else self._read) >= limit:
                return
            else:
                self._read_frame()

    def _read_frame(self) -> None:
        if self._failure:  # What follows damage must not pass for silence.
            raise self._failure
        try:
            frame = next(self._frames, None)
        except Exception as error:
            self._failure = error
            raise
        if frame is None:
            self._read = math.inf
        else:
            self._read += 1
            if frame.is_kept or self._keeps_all:
                self._kept.append(frame)
        if len(self._kept) >= self._most + self._fewest:
            self._cut()
        elif self._kept and self._read > self._kept[-1].number + LONG_PAUSE:
            while self._kept:
                self._cut()

    def _cut(self) -> None:
        window = Window.of(self._kept)
        if len(window) > self._most:
            last = min(self._most, len(window) - self._fewest)
            window = window[: window.quietest(last - self._fewest, last, SECOND_COST)]
        del self._kept[: len(window)]
        if self._keeps_all or window.active_seconds >= FEWEST_ACTIVE * FRAME_SECONDS:
            self._ready.append(window)
