"""Writes a safetensors file a piece at a time. The library needs every tensor in memory at once."""

import json
import math
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from foveal.utils.arrays import Array


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int  # In bytes.


class Writer:
    def __init__(self, file: BinaryIO, entries: Mapping[str, TensorInfo]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        # The widest types go first, which aligns every tensor.
        for name in sorted(
            entries, key=lambda n: -entries[n].size / max(1, math.prod(entries[n].shape))
        ):
            dtype, shape, size = entries[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            offsets[name], end = end, end + size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file = file
        self._places = {name: file.tell() + offset for name, offset in offsets.items()}

    def append(self, name: str, piece: Array) -> None:
        self._file.seek(self._places[name])
        self._places[name] += self._file.write(piece.tobytes())
