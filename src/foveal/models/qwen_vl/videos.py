"""How each generation of Qwen's vision models samples a video, sizes it and lays it out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from foveal.errors import InputError, ModelError
from foveal.media.resizing import Size
from foveal.media.videos import SAMPLING_KEYS, FrameSampling, Video, frame_times
from foveal.media.views import View
from foveal.models.files import CENTRED_NORMALIZATION, ModelFiles
from foveal.models.processor import Item, Placeholder
from foveal.models.qwen_vl import qwen2, qwen3
from foveal.models.qwen_vl.processor import MAX_PIXELS, DynamicProcessor, Options, grid_positions
from foveal.models.towers.dynamic import DynamicConfig
from foveal.utils import checks

MAX_TICK = 1 << 24  # Rotary angles take a position as a float32.

# How the authors sample a video file.
FPS = 2.0
MIN_FRAMES, MAX_FRAMES = 4, 768
MIN_FRAME_TOKENS, MAX_FRAME_TOKENS = 128, 768
MAX_VIDEO_TOKENS = 0.9 * 128_000


class QwenProcessor(DynamicProcessor):
    option_keys: tuple[str, ...] = SAMPLING_KEYS

    def __init__(self, files: ModelFiles, config: DynamicConfig) -> None:
        super().__init__(files, config)
        self._start = files.token("vision_start_token_id", default="<|vision_start|>")
        self._end = files.token("vision_end_token_id", default="<|vision_end|>")
        self.placeholders = {}
        for modality in ("image", "video"):
            slot = files.token(f"{modality}_token_id", default=f"<|{modality}_pad|>")
            self.placeholders[modality] = Placeholder(slot, wrapped=self._start + slot + self._end)

    def _views(self, video: Video, indices: list[int], size: Size) -> list[View]:
        """A view has the frames of one patch. The last frame repeats to fill the last view."""
        depth = self._config.frames
        padded = indices + indices[-1:] * (-len(indices) % depth)
        frames = (self._resized(frame, size) for frame in video.frames(padded))
        groups = zip(*[frames] * depth, strict=True)
        return [View(np.stack(group), self._normalization) for group in groups]

    def _blanks(self, size: Size, frames: int) -> list[View]:
        depth = self._config.frames
        return [View.blank(size, self._normalization, depth)] * math.ceil(frames / depth)


class Qwen2Processor(QwenProcessor):
    """A video is one run of tokens, whose first position counts the views."""

    def __init__(self, files: ModelFiles, config: DynamicConfig | None = None) -> None:
        super().__init__(files, config or qwen2.Tower.read(files.config))

    def video_options(self, given: Mapping[str, Any]) -> FrameSampling:
        return FrameSampling.read(given, FPS)

    def process_video(self, video: Video, options: Options) -> Item:
        indices, fps = self._choose_frames(video, options.video)
        limits = (
            self._limits(options) if video.presampled else self._frame_limits(options, len(indices))
        )
        views = self._views(video, indices, self._fit(video.size, *limits))
        return self._video(views, seconds_per_view=self._config.frames / fps)

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        fitted = self._fit(size, *self._frame_limits(options, frames))
        return self._video(self._blanks(fitted, frames), seconds_per_view=0)

    def _ticks(self, seconds_per_view: float, views: int) -> np.float32:
        """How far one view advances the time position."""
        return np.float32(1)

    def _frame_limits(self, options: Options, frames: int) -> tuple[int, float]:
        """Returns a frame's least and most pixels. A longer video gets smaller frames."""
        token = self._cell**2
        most = options.max_pixels or max(MAX_FRAME_TOKENS * token, options.min_pixels or 0)
        least = options.min_pixels or min(MIN_FRAME_TOKENS * token, most)
        share = MAX_VIDEO_TOKENS * token / frames * self._config.frames
        return least, min(most, max(share, int(least * 1.05)))

    def _choose_frames(self, video: Video, sampling: FrameSampling) -> tuple[list[int], float]:
        """Picks frames evenly from the first to the last. Returns them and the resulting fps."""
        rate, depth = video.rate or sampling.fps, self._config.frames
        if not sampling.applies_to(video):
            return list(range(video.count)), rate
        at_fps = min(max(video.count / rate * sampling.fps, MIN_FRAMES), MAX_FRAMES)
        count = min(
            sampling.num_frames or int(min(at_fps, video.count)) // depth * depth or 1, video.count
        )
        return _evenly(video, count), count / video.count * rate

    def _video(self, views: Sequence[View], seconds_per_view: float) -> Item:
        positions = grid_positions(len(views), *views[0].grid(self._cell))
        ticks = self._ticks(seconds_per_view, len(views))
        positions[:, 0] = positions[:, 0].astype(np.float32) * ticks
        text = self.placeholders["video"].slot * len(positions)
        return Item(text, tuple(views), positions=positions, frames=sum(v.frames for v in views))


class Qwen25Processor(Qwen2Processor):
    """Here the first position follows the clock."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, qwen2.WindowedTower.read(files.config))
        vision = files.config.section("vision_config")
        self._ticks_per_second = vision.positive("tokens_per_second", 4)

    def _ticks(self, seconds_per_view: float, views: int) -> np.float32:
        if self._ticks_per_second * seconds_per_view * views > MAX_TICK:
            raise InputError(f"its frames are {seconds_per_view:.3g} seconds apart, too many")
        # A position is floored, so the product must be in float32, as in transformers.
        return np.float32(self._ticks_per_second) * np.float32(seconds_per_view)


class Clip(NamedTuple):
    sampling: FrameSampling
    least: int  # These two limit the pixels of all the frames together,
    most: int
    most_per_frame: int | None  # and this those of one.


class Qwen3Processor(QwenProcessor):
    """Each view is laid out as an image, after its time in words."""

    option_keys = (*SAMPLING_KEYS, "cap_pixels_per_frame")

    def __init__(self, files: ModelFiles, config: DynamicConfig | None = None) -> None:
        super().__init__(files, config or qwen3.read_vision(files.config))
        video = self.placeholders["video"]
        self.placeholders = {**self.placeholders, "video": Placeholder(video.wrapped, video.slot)}
        self._encode, self._video = files.tokenizer.encode, files.video_preprocessor
        if (
            self._video.values
            and files.normalization(CENTRED_NORMALIZATION, self._video) != self._normalization
        ):
            raise ModelError(f"{self._video.origin} must normalize frames as images are normalized")

    def video_options(self, given: Mapping[str, Any]) -> Clip:
        settings, token = self._video, self._cell**2
        asked = {
            k: checks.integer(k, n, 1, MAX_PIXELS)
            for k, n in (given.get("size") or {}).items()
            if n is not None
        }
        size = settings.section("size").overridden(asked)
        key = "cap_pixels_per_frame"
        is_capped = checks.boolean(key, given.get(key, settings.get(key, False)))
        cap = settings.size("max_video_tokens", MAX_FRAME_TOKENS) * token if is_capped else None
        return Clip(
            FrameSampling.read(given, settings.positive("fps", FPS)),
            size.size("shortest_edge", MIN_FRAME_TOKENS * token),
            size.size("longest_edge", MAX_FRAME_TOKENS * token),
            given.get("max_pixels") or cap,
        )

    def process_video(self, video: Video, options: Options) -> Item:
        sampling, indices = options.video.sampling, list(range(video.count))
        if sampling.applies_to(video):
            at_fps = int(video.count / (video.rate or sampling.fps) * sampling.fps)
            usual = max(at_fps, self._video.size("min_frames", MIN_FRAMES))
            usual = min(usual, self._video.size("max_frames", MAX_FRAMES))
            indices = _evenly(video, min(sampling.num_frames or usual, video.count))
        size, depth = self._fit_clip(video.size, len(indices), options.video), self._config.frames
        times = frame_times(video, indices, sampling.fps)
        ends = (times[i : i + depth] for i in range(0, len(times), depth))
        return self._stamped(self._views(video, indices, size), [(t[0] + t[-1]) / 2 for t in ends])

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        views = self._blanks(self._fit_clip(size, frames, options.video), frames)
        return self._stamped(views, [0] * len(views))

    def _fit_clip(self, size: Size, frames: int, clip: Clip) -> Size:
        most = min(clip.most, clip.most_per_frame * frames) if clip.most_per_frame else clip.most
        padded = frames + -frames % self._config.frames
        return self._fit(self._enlarged(size), min(clip.least, most), most, padded)

    def _stamped(self, views: Sequence[View], seconds: Sequence[float]) -> Item:
        grid = grid_positions(1, *views[0].grid(self._cell))
        slots = self._start + self.placeholders["video"].slot * len(grid) + self._end
        stamps, positions = [f"<{time:.1f} seconds>" for time in seconds], [grid]
        for stamp in stamps[1:]:  # The two markers and the stamp between views are plain text.
            after, count = positions[-1].max() + 1, 2 + len(self._encode(stamp, False))
            positions += [
                after + np.arange(count, dtype=np.int32)[:, None].repeat(3, 1),
                after + count + grid,
            ]
        text, frames = "".join(s + slots for s in stamps), sum(view.frames for view in views)
        return Item(text, tuple(views), positions=np.concatenate(positions), frames=frames)


def _evenly(video: Video, count: int) -> list[int]:
    return [*map(int, np.linspace(0, video.count - 1, count).round())]
