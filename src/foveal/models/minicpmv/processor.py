"""Slices an image or a video's frames, and lays out a fixed number of tokens for each view."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.media.resizing import Size, cut_tiles, resize
from foveal.media.videos import SAMPLING_KEYS, FrameSampling, Video
from foveal.media.views import Normalization, View
from foveal.models.files import ModelFiles
from foveal.models.minicpmv.model import read_vision
from foveal.models.minicpmv.slicing import Slicing, plan_slices
from foveal.models.minicpmv.versions import read_version
from foveal.models.processor import Item, Placeholder, Processor, read_extras, require_count
from foveal.utils import checks
from foveal.utils.arrays import Floats

# The special tokens, under the names that the preprocessor's config has for them.
TOKENS = {
    "unk": "<unk>",
    "im_start": "<image>",
    "im_end": "</image>",
    "slice_start": "<slice>",
    "slice_end": "</slice>",
    "im_id_start": "<image_id>",
    "im_id_end": "</image_id>",
}
MAX_SLICES = 64
MAX_PACKING = 6
MAX_SINGLE_FRAMES = 64  # For the versions that do not pack.
MAX_GROUPS = 180
MAX_CHOSEN_PACKING = 3
TIME_STEP = 0.1


class Options(NamedTuple):
    slices: int
    image_ids: bool
    frame_slices: int
    sampling: FrameSampling
    packing: int | None


class MiniCPMProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        config, settings = files.config, files.preprocessor
        self._version = version = read_version(config)
        self._queries = config.count("query_num", 64)
        self._patch = read_vision(config).count("patch_size")
        self._side = settings.count("scale_resolution", 448)
        self._slices = settings.count("max_slice_nums", 9)
        self._image_ids = not version.early and settings.get(
            "use_image_id", config.get("use_image_id", True)
        )
        settings.require("image_feature_size", self._queries)
        settings.require("patch_size", self._patch)
        for source in (config, settings):
            source.require("slice_mode", True)
        self._normalization = Normalization(
            1 / 255,
            settings.numbers("norm_mean", 3, [0.5] * 3),
            settings.factors("norm_std", 3, [0.5] * 3),
        )
        self._tokens = {name: settings.get(name, usual) for name, usual in TOKENS.items()}
        modalities = ["image"] if version.early else ["image", "video"]
        self.placeholders = {
            m: Placeholder(f"(<{m}>./</{m}>)", self._tokens["unk"]) for m in modalities
        }
        self.template_variables = {"enable_thinking": False} if version.thinks else {}

    def options(self, overrides: Mapping[str, Any]) -> Options:
        keys = ["max_slice_nums"]
        if not self._version.early:
            keys += ["use_image_id", "video_max_slice_nums", *SAMPLING_KEYS]
        if self._version.packs_frames:
            keys += ["force_packing"]
        given = checks.mapping("mm_processor_kwargs", overrides, keys)

        def count(key: str, default: int, most: int) -> int:
            return default if given.get(key) is None else checks.integer(key, given[key], 1, most)

        return Options(
            slices=count("max_slice_nums", self._slices, MAX_SLICES),
            image_ids=checks.boolean("use_image_id", given.get("use_image_id", self._image_ids)),
            frame_slices=count("video_max_slice_nums", 1, MAX_SLICES),
            sampling=FrameSampling.read(given, fps=3 if self._version.packs_frames else 1),
            packing=count("force_packing", 0, MAX_PACKING) or None,
        )

    def process(self, image: Image.Image, options: Options) -> Item:
        plan = self._plan(image.size, options.slices)
        views = self._views([image], plan)
        return Item(self._layout(plan), views, label=self._label(options), size=plan.whole)

    def process_video(self, video: Video, options: Options) -> Item:
        if self._version.packs_frames:
            indices, packing, times = packed_frames(video, options.sampling, options.packing)
        else:
            indices, packing, times = single_frames(video, options.sampling)
        plan, frames = self._plan(video.size, options.frame_slices), video.frames(indices)
        groups = [
            self._views(islice(frames, packing), plan, times[start : start + packing])
            for start in range(0, len(indices), packing)
        ]
        return self._video(plan, groups)

    def coarser(self, options: Options, level: int) -> Options:
        return options._replace(slices=min(level, options.slices))

    def from_embeddings(
        self, embeddings: Floats, extras: Mapping[str, Any], options: Options
    ) -> Item:
        size = read_extras(extras, "image_sizes", "the image's width and height", 2)
        plan = self._plan((size[0], size[1]) if size else (1, 1), options.slices)
        taker = f"an image of {len(plan.sizes)} view(s)"
        remedy = "Give the image's width and height as image_sizes"
        require_count(embeddings, len(plan.sizes) * self._queries, taker, remedy)
        return Item(self._layout(plan), embeddings=embeddings, label=self._label(options))

    def dummy(self, options: Options, size: Size | None) -> Item:
        plan = self._plan(size or (self._side * options.slices, self._side), options.slices)
        return Item(self._layout(plan), self._blanks(plan, 1), label=self._label(options))

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        plan = self._plan(size, options.frame_slices)
        packing = (options.packing or MAX_CHOSEN_PACKING) if self._version.packs_frames else 1
        return self._video(plan, [self._blanks(plan, packing)] * -(-frames // packing))

    def _plan(self, size: Size, most: int) -> Slicing:
        return plan_slices(size, most, self._side, self._patch)

    def _views(
        self, frames: Iterable[Image.Image], plan: Slicing, times: tuple[int, ...] = ()
    ) -> tuple[View, ...]:
        """Cuts frames into views. Each view holds the same region of every frame."""
        sizes = [plan.overview, plan.whole] if plan.rows else [plan.overview]
        resized = ([resize(f, size, Image.Resampling.BICUBIC) for size in sizes] for f in frames)
        pixels = [np.stack(images) for images in zip(*resized, strict=True)]
        if plan.rows:
            pixels += cut_tiles(pixels.pop(), plan.rows, plan.columns)
        return tuple(View(part, self._normalization, times) for part in pixels)

    def _blanks(self, plan: Slicing, frames: int) -> tuple[View, ...]:
        times = (0,) * frames if frames > 1 else ()
        return tuple(View.blank(size, self._normalization, frames, times) for size in plan.sizes)

    def _video(self, plan: Slicing, groups: list[tuple[View, ...]]) -> Item:
        views = tuple(view for group in groups for view in group)
        text = "\n".join([self._layout(plan)] * len(groups))
        return Item(text, views, size=plan.whole, frames=sum(group[0].frames for group in groups))

    def _label(self, options: Options) -> str:
        return self._wrapped("im_id", "{}") if options.image_ids else ""

    def _layout(self, plan: Slicing) -> str:
        slots = self._tokens["unk"] * self._queries
        overview = self._wrapped("im", slots)
        piece = overview if self._version.early else self._wrapped("slice", slots)
        slices = "\n".join([piece * plan.columns] * plan.rows)
        return overview + (
            self._wrapped("slice", slices) if slices and self._version.early else slices
        )

    def _wrapped(self, name: str, inside: str) -> str:
        return self._tokens[f"{name}_start"] + inside + self._tokens[f"{name}_end"]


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
