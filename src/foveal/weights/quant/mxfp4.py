"""MXFP4, as gpt-oss stores its experts: 4-bit floats, with a power of two for every 32."""

from collections.abc import Iterator

import numpy as np

from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.errors import ModelError
from foveal.weights.safetensors_file import StoredTensor

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = (*MAGNITUDES, *(-value for value in MAGNITUDES))
NAN_EXPONENT = 255


class MXFP4(QuantizedMatrix):
    scheme = QuantScheme(FP4, BLOCK, has_bf16_scales=True)

    def __init__(self, blocks: StoredTensor, scales: StoredTensor | None) -> None:
        if not scales or blocks.shape != (*scales.shape, BLOCK // 2) or len(scales.shape) != 2:
            raise ModelError(f"tensor {blocks.name} lacks MXFP4 scales that match its shape")
        if {blocks.dtype, scales.dtype} != {"U8"}:
            raise ModelError(f"tensor {blocks.name} and its scales must be U8")
        self.name, self._tensors = blocks.name, (blocks, scales)
        self.shape = scales.shape[0], scales.shape[1] * BLOCK

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        count = self.shape[0]
        packed, exponents = (
            tensor.rows(self.first_row, count).read_bytes().reshape(count, -1)
            for tensor in self._tensors
        )
        if (exponents == NAN_EXPONENT).any():
            raise ModelError(f"tensor {self.name} holds NaN or infinity")
        pairs = packed.astype("<u2")
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)  # The low nibble comes first.
        scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)
        yield QuantizedRows(codes, scales, np.full(count, BLOCK, np.int32))


def gather_layers(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor | QuantizedMatrix]:
    layers: dict[str, StoredTensor | QuantizedMatrix] = dict(tensors)
    for layer in (name.removesuffix(".blocks") for name in tensors if name.endswith(".blocks")):
        layers[f"{layer}.weight"] = MXFP4(
            tensors[f"{layer}.blocks"], tensors.get(f"{layer}.scales")
        )
        del layers[f"{layer}.blocks"], layers[f"{layer}.scales"]
    return layers
