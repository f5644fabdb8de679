"""A GGUF file's metadata and its list of tensors.

The `gguf` package makes an array for each token, which takes seconds for a real vocabulary.
"""

import contextlib
import math
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.gguf.blocks import stored_type
from foveal.weights.safetensors_file import REMEDY, StoredTensor

MAGIC, VERSIONS = b"GGUF", (2, 3)
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
MAX_DIMENSIONS, MAX_ENTRIES, MAX_ITEMS = 4, 1 << 17, 1 << 22
LONG_ARRAY = 1024  # Longer arrays stay as they are stored.
REMOTE_BYTES = (1 << 16, 1 << 25)  # A header is short unless it has a vocabulary, of up to 16 MB.
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of texts as the file has it: each one follows its length."""

    data: bytes

    def __contains__(self, text: str) -> bool:
        return _stored(text) in self.data

    def without_last(self, text: str) -> "Strings":
        return Strings(self.data.removesuffix(_stored(text)))

    def decoded(self) -> list[str]:
        texts, data, end, length_at = [], self.data, 0, _LENGTH.unpack_from
        while end < len(data):
            start = end + 8
            end = start + length_at(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


def _stored(text: str) -> bytes:
    return _LENGTH.pack(len(encoded := text.encode())) + encoded


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # Shapes are outermost first, as in safetensors.

    def section(self, prefix: str) -> Settings:
        own = {
            k[len(prefix) + 1 :]: v for k, v in self.metadata.items() if k.startswith(f"{prefix}.")
        }
        return Settings(own, f"{self.path.name}, {prefix}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ModelError(f"tensor {name} is missing from {self.path}")
        return self.tensors[name].shape


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(32)
            if b"https://git-lfs" in start:
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`"
                )
            if not start.startswith(MAGIC):
                raise ModelError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data, len(data)).header()
    except OSError as error:
        raise ModelError(f"the weights file {path} cannot be read: {error.strerror}") from error


def read_remote_header(path: Path, size: int, read_start: Callable[[int], bytes]) -> Header | None:
    """Reads it from a file's first bytes. Returns None if it is too long to be worth that."""
    for count in REMOTE_BYTES:
        if not (start := read_start(min(count, size))).startswith(MAGIC):
            raise ModelError(f"{path} is not a GGUF file")
        with contextlib.suppress(EOFError):
            return _Parser(path, start, size).header()
    return None


class _Parser:
    """Every count is checked against the file's size before it is used."""

    def __init__(self, path: Path, data: mmap.mmap | bytes, size: int) -> None:
        """`data` may be only the start of the file. A header that goes past it raises EOFError."""
        self._path, self._data, self._size, self._at = path, data, size, len(MAGIC)

    def header(self) -> Header:
        version, tensors, keys = self._numbers("IQQ")
        if version not in VERSIONS:
            form = "is big-endian" if version >> 24 in VERSIONS else f"has version {version}"
            raise ModelError(f"{self._path} {form}; only little-endian GGUF 2 and 3 load")
        self._require(max(tensors, keys) <= MAX_ENTRIES, "lists too many entries")
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(keys)}
        entries: list[Any] = [
            (self._text(), self._shape(), *self._numbers("IQ")) for _ in range(tensors)
        ]
        alignment = Settings(metadata, self._path.name).size("general.alignment", 32)
        start = self._at + -self._at % alignment
        stored = {name: self._tensor(name, s, kind, start + at) for name, s, kind, at in entries}
        self._require(len(stored) == tensors, "lists a tensor twice")
        end = 0
        for tensor in sorted(stored.values(), key=lambda tensor: tensor.offset):
            self._require(tensor.offset >= end, f"misplaces {tensor.name}")
            end = tensor.offset + tensor.size
        self._reach(end)
        return Header(self._path, metadata, stored)

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> StoredTensor:
        dtype, weights, size = stored_type(kind, f"tensor {name} of {self._path}")
        self._require(all(shape) and shape[-1] % weights == 0, f"gives {name} no whole blocks")
        return StoredTensor(
            name, dtype, shape, self._path, offset, math.prod(shape) // weights * size
        )

    def _shape(self) -> tuple[int, ...]:
        (count,) = self._numbers("I")
        self._require(count <= MAX_DIMENSIONS, f"gives a tensor {count} dimensions")
        return self._numbers("Q" * count)[::-1] or (1,)

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._text()
        if kind != ARRAY:
            return self._numbers(self._format(kind))[0]
        kind, count = self._numbers("IQ")
        self._require(count <= MAX_ITEMS, f"has an array of {count:,} items")
        if kind == STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._format(kind)}")
        values = np.frombuffer(self._bytes(count * dtype.itemsize), dtype)
        return values if count > LONG_ARRAY else values.tolist()

    def _strings(self, count: int) -> Strings:
        data, end, length_at = self._data, self._at, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end += 8  # That is past the end of the file.
        return Strings(self._bytes(end - self._at))

    def _format(self, kind: int) -> str:
        self._require(kind in NUMBERS, f"has a value of the unknown type {kind}")
        return NUMBERS[kind]

    def _text(self) -> str:
        return self._bytes(*self._numbers("Q")).decode(errors="replace")

    def _numbers(self, format_: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{format_}", self._bytes(struct.calcsize(f"<{format_}")))

    def _bytes(self, count: int) -> bytes:
        self._reach(end := self._at + count)
        if end > len(self._data):
            raise EOFError
        start, self._at = self._at, end
        return self._data[start:end]

    def _reach(self, end: int) -> None:
        if end > self._size:
            raise ModelError(
                f"{self._path} is cut off: it has {self._size:,} bytes and needs at least "
                f"{end:,}. {REMEDY}"
            )

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise ModelError(f"{self._path} is damaged: its header {problem}. {REMEDY}")
