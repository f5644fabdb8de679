"""The dataset `custom`: a JSONL file with a prompt on each line."""

import itertools
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from foveal.bench.datasets.sample import Media, Sample, data_url
from foveal.bench.options import CustomFlags
from foveal.errors import FovealError, InputError
from foveal.media.decoding.image_file import open_image
from foveal.media.urls import is_url
from foveal.prompts.tokenizer import Tokenizer
from foveal.prompts.tokenizer.base import require_unicode
from foveal.utils import checks
from foveal.utils.text_file import read_lines

DEFAULT_OUTPUT_TOKENS = 256
IMAGE_KEYS = ("image_files", "images", "image")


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
