"""Reads an array from a .npy file, or from what `torch.save` wrote. Nothing is unpickled."""

import io
import math
import pickletools
import zipfile
from typing import Any

import numpy as np

from foveal.errors import InputError
from foveal.utils.arrays import Array, to_float32

STORAGES = {
    "Float": np.float32,
    "Double": np.float64,
    "Half": np.float16,
    "BFloat16": np.uint16,
    "Long": np.int64,
    "Int": np.int32,
}
MAX_PICKLE_BYTES = 4096


def read_tensor(data: bytes) -> Array:
    try:
        return _from_torch(data) if data.startswith(b"PK") else _from_npy(data)
    except Exception as error:  # NumPy's and zipfile's parsers raise whatever fails first.
        raise InputError(
            f"it is neither a .npy file nor one tensor from torch.save: {error}"
        ) from error


def _from_npy(data: bytes) -> Array:
    npy: Any = np.lib.format
    file = io.BytesIO(data)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    # A view cannot be larger than the file, whatever its header claims.
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if by_columns else "C")


def _from_torch(data: bytes) -> Array:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type or info.flag_bits & 1 for info in entries.values()):
            raise ValueError("it is compressed or encrypted")
        pickle = archive.read(entries["data.pkl"])[:MAX_PICKLE_BYTES]
        stored = archive.read(entries["data/0"])
    # The pickle is disassembled, not run. It names three globals; its integers give the layout.
    codes = [(code.name, value) for code, value, _ in pickletools.genops(pickle)]
    rebuild, storage, _ = (str(value) for name, value in codes if name == "GLOBAL")
    if rebuild != "torch._utils _rebuild_tensor_v2":
        raise ValueError(f"it holds {rebuild}")
    _, offset, *layout = (int(v or 0) for name, v in codes if name.startswith(("BININT", "LONG1")))
    shape, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    values = np.frombuffer(stored, STORAGES[storage.removeprefix("torch ").removesuffix("Storage")])
    if math.prod(shape) > len(values):
        raise ValueError("it has more elements than bytes")
    size = values.itemsize
    view = np.ndarray(shape, values.dtype, stored, offset * size, [n * size for n in strides])
    return to_float32(view) if view.dtype == np.uint16 else view
