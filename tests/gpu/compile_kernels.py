"""Compiles the kernels for a GPU that need not be there, at the shapes of published models.

Run with a compute capability, such as 90. It prints a line of JSON for each compiled kernel.
The launches are the back end's own, on the meta device, so each is specialized as it would be.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from foveal.backends.cuda.kernels import attention, rotary, rowwise
from foveal.backends.cuda.kernels import quantized as quantized
from foveal.backends.cuda.kernels.lookup import lookup_ptx
from foveal.backends.ops import Paging, Scoring
from foveal.weights.quant.bitsandbytes.nf4 import TABLE

PROGRAMS = 512


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def paged(dtype, rows, heads, kv_heads, size, cap=0):
    tables = empty(1, 4, dtype=torch.int32), empty(9, dtype=torch.int32)
    pages = Paging(empty(1, 2, 16, kv_heads, size, dtype=dtype), *tables)
    q = empty(rows, heads * size, dtype=dtype)
    attention.paged_attention(q, pages, 0, Scoring(0.1, cap), PROGRAMS)
    return pages


def tower(dtype, size):
    q = empty(99, 16 * size, dtype=dtype)
    attention.full_attention(q, q, q, empty(2, 4, dtype=torch.int32), size, 0.1)


def product(dtype, rows, inputs, block, straddles=False):
    """Of 4-bit codes, or with no block of bytes."""
    codes = empty(4096, 4096, dtype=torch.uint8 if block else torch.int8)
    scales = empty(4096, -(-inputs // (block or inputs)) + straddles)
    splits = empty(4096, dtype=torch.int32) if straddles else None
    table = empty(16) if block and dtype == torch.float32 else None
    lookup = lookup_ptx(TABLE.tolist(), dtype) if block and table is None else None
    values = empty(16 if block else 256)
    weight = quantized.Packed(codes, scales, splits, table, lookup, block or inputs, values, inputs)
    quantized.quantized_product(empty(rows, inputs, dtype=dtype), weight, PROGRAMS)


def each_kernel(dtype):
    x, gains = empty(7, 4096), empty(4096)
    rowwise.norm(x, x, gains, None, 1e-5, None, dtype)
    rowwise.epilogue(empty(7, 22016), None, "silu", True, None, dtype)
    rotary.rotary(empty(7, 1280), empty(7, 80), dtype)
    pages = paged(dtype, 1, 28, 4, 128)
    rotary.rotate_and_store(empty(1, 3584), *[empty(1, 512)] * 2, empty(1, 128), pages, 0)
    tower(dtype, 72)
    product(dtype, 1, 4096, 64)


def other_branches(dtype):
    x, gains = empty(7, 1152), empty(1152)
    rowwise.norm(x, None, gains, gains, 1e-5, x, dtype)
    for activation in ("none", "gelu", "gelu_tanh", "quick_gelu"):
        rowwise.epilogue(x, gains, activation, False, x, dtype)
    pages = paged(dtype, 4096, 16, 8, 256, cap=50)
    rotary.rotate_and_store(empty(1, 4096), *[empty(1, 2048)] * 2, None, pages, 0)
    product(dtype, 4096, 3420, 64, straddles=True)
    product(dtype, 64, 4096, None)


def main(capability, *thorough):
    target, run = GPUTarget("cuda", int(capability), 32), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=int, get_current_stream=int, get_current_target=lambda: target
        )
    )

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        found = {"kernel": kernel.__name__, "precision": precision}
        sizes = {"shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
        print(json.dumps(found | sizes), flush=True)

    triton.JITFunction.run = compile_only
    for precision in ("bfloat16", "float16", "float32"):
        each_kernel(getattr(torch, precision))
        if precision == "bfloat16" or thorough:
            other_branches(getattr(torch, precision))


if __name__ == "__main__":
    main(*sys.argv[1:])
