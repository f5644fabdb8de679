"""The datasets `random` and `random-mm`: no two requests share a prompt or an image."""

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.bench.datasets.sample import Media, Sample, data_url
from foveal.bench.datasets.words import Words
from foveal.bench.options import MEDIA_LIMITS, RandomFlags, RandomMediaFlags
from foveal.errors import InputError
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks

MAX_SIDE = 16384


class Bucket(NamedTuple):
    height: int
    width: int
    frames: int

    @property
    def modality(self) -> str:
        return "image" if self.frames == 1 else "video"

    def noise(self, rng: np.random.Generator) -> Media:
        files = [io.BytesIO() for _ in range(self.frames)]
        for file in files:
            pixels = rng.bytes(3 * self.width * self.height)
            Image.frombytes("RGB", (self.width, self.height), pixels).save(file, "JPEG")
        return Media(
            self.modality, data_url(f"{self.modality}/jpeg", *map(io.BytesIO.getvalue, files))
        )


class RandomText(RandomFlags):
    has_media = False

    def samples(self, tokenizer: Tokenizer, chat: bool, seed: int) -> Iterator[Sample]:
        rng = np.random.default_rng(seed)
        words = Words(tokenizer, rng)
        prefix = words.draw(self.random_prefix_len)
        # A completion's BOS counts towards its length. A chat's template comes on top.
        added = 0 if chat else len(tokenizer.encode(""))
        while True:
            length = self.random_prefix_len + max(1, self._vary(self.random_input_len, rng) - added)
            output_tokens = max(1, self._vary(self.random_output_len, rng))
            yield Sample(words.text(prefix, length), output_tokens, list(self._media(rng)))

    def _vary(self, length: int, rng: np.random.Generator) -> int:
        return int(rng.integers(*_range(length, self.random_range_ratio), endpoint=True))

    def _media(self, rng: np.random.Generator) -> Iterator[Media]:
        return iter(())


@dataclass
class RandomMultimodal(RandomMediaFlags, RandomText):
    has_media = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._weights = _weights(self.random_mm_bucket_config)
        flag = "--random-mm-limit-mm-per-prompt"
        given = MEDIA_LIMITS | checks.mapping(
            flag, self.random_mm_limit_mm_per_prompt, MEDIA_LIMITS
        )
        self._limits = {
            bucket.modality: checks.integer(flag, given[bucket.modality], low=0)
            for bucket in self._weights
        }
        base, ratio = self.random_mm_base_items_per_request, self.random_mm_num_mm_items_range_ratio
        fewest, most = _range(base, ratio)
        if fewest > (allowed := sum(self._limits.values())):
            raise InputError(f"a request needs {fewest} items, but {flag} allows {allowed}")
        self._counts = fewest, min(most, allowed)

    def _media(self, rng: np.random.Generator) -> Iterator[Media]:
        room = dict(self._limits)
        for _ in range(rng.integers(*self._counts, endpoint=True)):
            buckets = [bucket for bucket in self._weights if room[bucket.modality]]
            weights = np.array([self._weights[bucket] for bucket in buckets])
            bucket = buckets[rng.choice(len(buckets), p=weights / weights.sum())]
            room[bucket.modality] -= 1
            yield bucket.noise(rng)


def _range(middle: int, ratio: float) -> tuple[int, int]:
    spread = math.ceil(round(middle * ratio, 6))  # 100 * 0.07 is a little over 7.
    return middle - spread, middle + spread


def _weights(config: Mapping[Any, float]) -> dict[Bucket, float]:
    flag, weights = "--random-mm-bucket-config", {}
    for key, weight in config.items():
        try:  # In JSON, a key is the tuple's text.
            bucket = Bucket(*map(int, str(key).strip("()[] ").split(",")))
        except (TypeError, ValueError):
            raise InputError(f"{flag} has the key {key!r}, not (height, width, frames)") from None
        for name, size in bucket._asdict().items():
            checks.integer(f"in {flag}, {name}", size, 1, MAX_SIDE)
        if checks.number(f"in {flag}, a weight", weight, low=0):
            weights[bucket] = float(weight)
    if not weights:
        raise InputError(f"{flag} needs a bucket with a weight above 0")
    return weights
