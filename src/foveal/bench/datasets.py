"""The prompts that benchmarks send: random text, random text with images, or a file's."""

import base64
import io
import itertools
import json
import math
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.bench.options import MEDIA_LIMITS, CustomFlags, Prompts, RandomFlags, RandomMediaFlags
from foveal.errors import FovealError, InputError
from foveal.media.decoding.image_file import open_image
from foveal.media.urls import is_url
from foveal.prompts.tokenizer import Tokenizer
from foveal.prompts.tokenizer.base import require_unicode
from foveal.utils import checks
from foveal.utils.options import flag
from foveal.utils.text_file import read_lines

MAX_SIDE = 16384
VOCABULARY = 4096  # This many words make every prompt unique, and are quick to find.
MAX_REPAIRS = 32
WORD_TWICE = re.compile(r" ?([^\W\d_]+) \1")
DEFAULT_OUTPUT_TOKENS = 256
IMAGE_KEYS = ("image_files", "images", "image")


class Media(NamedTuple):
    modality: str  # image or video
    url: str


@dataclass(frozen=True)
class Sample:
    prompt: str
    output_tokens: int
    media: Sequence[Media] = ()

    def messages(self) -> list[Any]:
        """A conversation of one turn. As in vLLM, the media follow the text."""
        parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}} for kind, url in self.media]
        return [{"role": "user", "content": [{"type": "text", "text": self.prompt}, *parts]}]


def data_url(mime_type: str, *files: bytes) -> str:
    """Several files are the frames of a video."""
    return f"data:{mime_type};base64," + ",".join(base64.b64encode(f).decode() for f in files)


class Words:
    """The tokens that are whole words. A text of arbitrary tokens encodes to other tokens."""

    def __init__(self, tokenizer: Tokenizer, rng: np.random.Generator) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        words = filter(self._is_word, rng.permutation(len(tokenizer)).tolist())
        self._ids = np.array(list(itertools.islice(words, VOCABULARY)))
        if len(self._ids) < 2:
            raise InputError("the tokenizer has too few whole words to make random prompts from")

    def draw(self, count: int) -> list[int]:
        ids: list[int] = self._rng.choice(self._ids, count).tolist()
        return ids

    def text(self, start: list[int], length: int) -> str:
        """Makes a text that begins with the tokens `start`, and encodes to `length` tokens."""
        ids = start
        for _ in range(MAX_REPAIRS):  # A few vocabularies have tokens that span words.
            text = self._tokenizer.decode(ids[:length] + self.draw(max(0, length - len(ids))))
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            if len(ids) == length:
                return text
        raise InputError(f"no random text was found that the tokenizer makes {length} tokens of")

    def _is_word(self, id_: int) -> bool:
        # The token is decoded twice, because some decoders drop the space that starts a text.
        text = self._tokenizer.decode([id_, id_])
        return (
            not self._tokenizer.is_added(id_)
            and WORD_TWICE.fullmatch(text) is not None
            and self._tokenizer.encode(text, add_special_tokens=False) == [id_, id_]
        )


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


class _File(NamedTuple):
    """An image that is read when its turn comes."""

    path: Path
    mime_type: str


class _Line(NamedTuple):
    prompt: str
    output_tokens: int
    images: list[_File | str]


class Custom(CustomFlags):
    """The whole file is checked when the dataset is made."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_path is None:
            raise InputError("--dataset-name custom needs --dataset-path")
        self._lines = []
        for number, line in read_lines(self.dataset_path):
            try:
                if line.strip():
                    self._lines.append(self._parse(line.rstrip()))
            except InputError as error:
                raise InputError(f"{self.dataset_path}, line {number}: {error}") from error
        if not self._lines:
            raise InputError(f"{self.dataset_path} has no prompts")

    @property
    def has_media(self) -> bool:
        return any(line.images for line in self._lines)

    def samples(self, tokenizer: Tokenizer, chat: bool, seed: int) -> Iterator[Sample]:
        lines = list(self._lines)
        if not self.disable_shuffle:
            random.Random(seed).shuffle(lines)
        for prompt, output_tokens, images in itertools.cycle(lines):
            if not (chat or self.skip_chat_template):
                prompt = _templated(prompt, tokenizer)
            yield Sample(prompt, output_tokens, [Media("image", _url(image)) for image in images])

    def _parse(self, line: str) -> _Line:
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not JSON: {error.msg}, at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not JSON: {error}") from None
        fields = _by_plain_keys(fields) if isinstance(fields, dict) else {}
        if not fields.get("prompt"):
            raise InputError('it must be an object with a "prompt" that is not empty')
        require_unicode(checks.string("prompt", fields["prompt"]))
        sources = []
        for key in IMAGE_KEYS:
            value = fields.get(key)
            listed = [value] if isinstance(value, str) else checks.items(key, value)
            sources += [checks.string(f"each of {key}", source) for source in listed]
        output_tokens = self._output_tokens(fields.get("output_tokens"))
        return _Line(fields["prompt"], output_tokens, [*map(self._image, sources)])

    def _output_tokens(self, own: object) -> int:
        if own is None and self.custom_output_len is None:
            return DEFAULT_OUTPUT_TOKENS
        if self.custom_output_len is None or self.custom_output_len == -1:
            # A table with gaps in this column saves the rest as floats.
            whole = int(own) if isinstance(own, float) and own.is_integer() else own
            return checks.integer("output_tokens", whole, low=1)
        return self.custom_output_len

    def _image(self, source: str) -> _File | str:
        if is_url(source):
            return source
        try:
            path = Path(os.path.expanduser(source))
            if (beside := self.dataset_path.parent / path).exists():
                path = beside
            with open_image(path) as image:
                # A camera's JPEG may open as MPO, a type that no server expects.
                return _File(path, f"image/{str(image.format).replace('MPO', 'JPEG').lower()}")
        except (OSError, ValueError) as error:
            raise InputError(f"the image {source[:200]!r} cannot be read: {error}") from error


def _by_plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Lower-cases the keys. A table's header may say `Image`, which would otherwise be skipped."""
    plain: dict[str, Any] = {}
    for key, value in fields.items():
        name = "_".join(key.lower().split())
        if name in plain and name in ("prompt", "output_tokens", *IMAGE_KEYS):
            raise InputError(f"it has {name} twice")
        plain[name] = value
    return plain


def _templated(prompt: str, tokenizer: Tokenizer) -> str:
    turn = [{"role": "user", "content": prompt}]
    try:
        return str(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
    except FovealError as error:
        raise InputError(f"{error}. --skip-chat-template sends prompts as they are") from error


def _url(image: _File | str) -> str:
    return image if isinstance(image, str) else data_url(image.mime_type, image.path.read_bytes())


KINDS: dict[str, type[RandomText | Custom]] = {
    "random": RandomText,
    "random-mm": RandomMultimodal,
    "custom": Custom,
}


def open_dataset(prompts: Prompts, flags: Mapping[str, Any]) -> RandomText | Custom:
    """`flags` are all that the command was given. Those of another dataset are refused."""
    name, kind = prompts.dataset_name, KINDS[prompts.dataset_name]
    given = {f.name: flags[f.name] for k in KINDS.values() for f in fields(k) if f.name in flags}
    if prompts.output_len is not None:
        length = "custom_output_len" if kind is Custom else "random_output_len"
        if given.setdefault(length, prompts.output_len) != prompts.output_len:
            raise InputError(f"--output-len and {flag(length)} disagree")
    if foreign := given.keys() - {field.name for field in fields(kind)}:
        raise InputError(f"{flag(min(foreign))} does not apply to --dataset-name {name}")
    return kind(**given)
