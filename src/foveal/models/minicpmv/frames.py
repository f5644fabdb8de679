"""Which frames of a video the model sees, and which of them share their tokens."""

import math
from typing import NamedTuple

import numpy as np

from foveal.media.videos import FrameSampling, Video

MAX_SINGLE_FRAMES = 64  # For the versions that do not pack.
MAX_GROUPS = 180
MAX_CHOSEN_PACKING = 3
TIME_STEP = 0.1


class Frames(NamedTuple):
    indices: list[int]
    packing: int = 1  # The frames in a group. The last group may have fewer.
    times: tuple[int, ...] = ()  # The frames' times in units of TIME_STEP, if the model takes them.


def single_frames(video: Video, sampling: FrameSampling) -> Frames:
    if not sampling.applies_to(video):
        return Frames(list(range(video.count)))
    if sampling.num_frames:
        return Frames(_midpoints(video.count, sampling.num_frames))
    stride = max(1, round(min((video.rate or sampling.fps) / sampling.fps, video.count)))
    regular = range(0, video.count, stride)
    return Frames([regular[i] for i in _midpoints(len(regular), MAX_SINGLE_FRAMES)])


def packed_frames(video: Video, sampling: FrameSampling, packing: int | None) -> Frames:
    rate = video.rate or sampling.fps
    duration = video.count / rate
    if not sampling.applies_to(video):
        count, needed = video.count, video.count / MAX_GROUPS
    elif sampling.num_frames:
        count, needed = sampling.num_frames, sampling.num_frames / MAX_GROUPS
    elif sampling.fps * int(duration) <= MAX_GROUPS:
        count, needed = round(min(sampling.fps, round(rate) or rate) * min(MAX_GROUPS, duration)), 1
    else:
        count = round(min(sampling.fps * duration, MAX_GROUPS * MAX_CHOSEN_PACKING))
        needed = sampling.fps * duration / MAX_GROUPS
    indices = _midpoints(video.count, max(count, 1))
    seconds = np.array(indices) / rate if video.times is None else video.times[indices]
    last_step = math.ceil(max(duration, seconds[-1]) / TIME_STEP) - 1
    steps = np.minimum(np.rint(seconds / TIME_STEP), last_step)
    # The authors go to seconds and back, and truncate, so that steps such as 43 come out one lower.
    times = tuple(map(int, steps * TIME_STEP / TIME_STEP))
    return Frames(indices, packing or math.ceil(min(needed, MAX_CHOSEN_PACKING)), times)


def _midpoints(total: int, count: int) -> list[int]:
    """Picks the middle frame of each of `count` equal parts, or all frames if there are fewer."""
    gap = total / min(count, total)
    return [int(i * gap + gap / 2) for i in range(min(count, total))]
