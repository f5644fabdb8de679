"""The layers of `nearest`, as compressed-tensors would save them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from foveal.utils.arrays import Array
from foveal.weights.quant.in_flight import W8A8, Fp8, Nearest
from foveal.weights.safetensors_file import StoredTensor
from foveal.weights.safetensors_writer import TensorInfo

ITEM_BYTES = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "I8": 1, "F8_E4M3": 1}
# How a library that reads the config can tell a tower's layers from a decoder's with the same end.
IN_TOWER = re.compile(r".*(vision|visual|vpm|resampler|connector|projector|merger).*")
BY_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}


def describe(
    matrices: Mapping[str, Nearest], uncalled: Sequence[str], routers: Sequence[str]
) -> dict[str, object]:
    """The commonest scheme is that of every linear layer that no other names."""
    schemes = {name: json.dumps(_scheme(matrix)) for name, matrix in matrices.items()}
    ranked = [scheme for scheme, _ in Counter(schemes.values()).most_common()]
    alike: dict[str, set[str]] = {}
    for name, scheme in schemes.items():
        alike.setdefault(_target(name, any_block=True), set()).add(scheme)
    targets: dict[str, set[str]] = {scheme: set() for scheme in ranked}
    for name, scheme in schemes.items():
        own = _target(name, any_block=len(alike[_target(name, any_block=True)]) == 1)
        targets[scheme].add("Linear" if scheme == ranked[0] else own)
    groups = [json.loads(scheme) | {"targets": sorted(own)} for scheme, own in targets.items()]
    kept = [*uncalled, *routers]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if groups else "dense",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ["re:.*lm_head$", *sorted({_target(name, any_block=True) for name in kept})],
    }


def entries(matrix: Nearest, tensor: StoredTensor) -> dict[str, TensorInfo]:
    (outputs, inputs), scheme = matrix.shape, matrix.scheme
    groups = inputs // scheme.block
    own = {"_scale": _info(scheme.scales[0].type, outputs, groups)}
    if not _is_packed(matrix):
        return own | {"": _info("F8_E4M3" if scheme.is_fp8 else "I8", outputs, inputs)}
    own |= {
        "_packed": _info("I32", outputs, -(-inputs * scheme.bits // 32)),
        "_shape": _info("I64", 2),
    }
    return own | ({"_zero_point": _info("I32", -(-outputs // 8), groups)} if scheme.minima else {})


def pieces(matrix: Nearest, tensor: StoredTensor) -> Iterator[tuple[str, Array]]:
    zeros: list[Array] = []
    for rows in matrix.quantized_pieces():
        yield "_scale", rows.factors[0]
        zeros += rows.factors[1:]
        if _is_packed(matrix):
            yield (
                "_packed",
                _words(rows.packing.unpack(rows.codes, matrix.depth), matrix.scheme.bits),
            )
        else:
            yield "", rows.codes
    if _is_packed(matrix):
        yield "_shape", np.array(matrix.shape, np.int64)
    if zeros:  # They are packed along the outputs.
        yield "_zero_point", _words(np.concatenate(zeros).T, 4).T.copy()


def _is_packed(matrix: Nearest) -> bool:
    return not isinstance(matrix, W8A8 | Fp8)


def _scheme(matrix: Nearest) -> dict[str, Any]:
    scheme = matrix.scheme
    kind, is_grouped = "float" if scheme.is_fp8 else "int", scheme.block < matrix.depth
    return {
        "format": f"{'pack' if _is_packed(matrix) else kind}-quantized",
        "input_activations": BY_TOKEN if matrix.expects_rounded_inputs else None,
        "weights": {
            "num_bits": scheme.bits,
            "type": kind,
            "symmetric": not scheme.minima,
            "strategy": "group" if is_grouped else "channel",
            "group_size": scheme.block if is_grouped else None,
        },
    }


def _target(name: str, any_block: bool) -> str:
    """Libraries give a model's parts other prefixes than its file does, so this names the end."""
    parts = name.split(".")[:-1]
    start = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts)) - 1
    end = r"\.".join(
        r"\d+" if any_block and part.isdecimal() else re.escape(part) for part in parts[start:]
    )
    return rf"re:(?{'=' if IN_TOWER.match(name) else '!'}{IN_TOWER.pattern})(.*\.)?{end}$"


def _words(codes: Array, bits: int) -> Array:
    padded = np.ascontiguousarray(np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits)))))
    return np.asarray(padded if bits == 8 else padded[:, ::2] | padded[:, 1::2] << 4).view(np.int32)


def _info(dtype: str, *shape: int) -> TensorInfo:
    return TensorInfo(dtype, shape, math.prod(shape) * ITEM_BYTES[dtype])
