"""Compiles the kernels for a GPU that need not be there, at the shapes of published models.

Run with a compute capability, such as 90. It prints a line of JSON for each compiled kernel.
The launches are the back end's own, on the meta device, so each is specialized as it would be.
"""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from foveal.backends.backend import Draw, Update
from foveal.backends.cuda import sampling
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels import attention, rotary, rowwise
from foveal.backends.cuda.ops import CudaOps
from foveal.backends.ops import Paging, Routing, Scoring, StateShape
from gpu.stand_in import StandIn
from support.helpers import InMemory
from support.quantized_matrices import SCHEMES, Bytes, Nibbles, RandomCodes


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def pages(cache):
    return Paging(cache, empty(1, 4, dtype=torch.int32), empty(9, dtype=torch.int32))


def paged(dtype, rows, heads, kv_heads, size, cap=0, lookahead=None, sinks=None):
    paging, q = (
        pages(empty(1, 2, 16, kv_heads, size, dtype=dtype)),
        empty(rows, heads * size, dtype=dtype),
    )
    attention.paged_attention(q, paging, 0, Scoring(0.1, cap), lookahead, sinks, 512)
    return paging


def plain(outputs, inputs):
    return InMemory(np.zeros((outputs, inputs), np.float32))


def product(ops, part, *rows):
    for count in rows:
        ops.linear(empty(count, part.shape[1]), ops.load_matrix([part]))


def experts(ops, make, rows):
    up, down = (ops.load_matrix([make(*shape)]) for shape in ((1536, 2048), (2048, 768)))
    stacked = ops.load_experts([up] * 128, [down] * 128, np.ones(128, np.float32))
    ops.experts(x := empty(rows, 2048), empty(rows, 128), stacked, Routing(8), "silu", x)
    ops.experts(x, empty(rows, 128), stacked, Routing(8, sigmoid_bias=empty(128)), "silu")


def each_kernel(ops, dtype):
    x, gains = empty(7, 4096), empty(4096)
    rowwise.norm(x, x, gains, None, 1e-5, None, dtype)
    rotary.rotary(empty(7, 1280), rotary.Rotation(empty(7, 80), 80, 40), dtype)
    paging, rotation = paged(dtype, 512, 28, 4, 128), rotary.Rotation(empty(1, 128), 128, 64)
    rotary.rotate_and_store(empty(1, 3584), *[empty(1, 512)] * 2, rotation, paging, 0)
    paged(dtype, 1, 32, 4, 512)
    ops.ragged_attention(*[empty(99, 16 * 72)] * 3, [99], 72, 0.1)
    product(ops, Nibbles((64, 4096), 64), 1, 512)
    experts(ops, plain, 1)
    sampling.sample(ops.gpu, empty(1, 152_064), [Draw(1)])

    states = pages(ops.new_states(StateShape(1, 4, 8192, 32, 128, 128), 2))
    ops.causal_conv(empty(7, 8192), empty(4, 8192), True, states, 0)
    q, gates, rates = empty(7, 2048, dtype=dtype), empty(7, 32), empty(32)
    ops.delta_rule(q, q, x, gates, gates, rates, rates, states, 0)

    matrix = ops.with_adapters(ops.load_matrix([plain(512, 4096)]))
    ops.set_adapter(matrix, 1, [Update(plain(16, 4096).values, plain(512, 16).values, 0)])
    ops.use_adapters(1)
    ops.linear(x, matrix)


def other_branches(ops, dtype, is_thorough):
    x, gains = empty(7, 1152), empty(1152)
    rowwise.norm(x, None, gains, gains, 1e-5, x, dtype)
    for activation in ("none", "gelu", "gelu_tanh", "quick_gelu", "clamped_swiglu"):
        rowwise.epilogue(x, gains, activation, activation == "clamped_swiglu", None, dtype)
    ops.elementwise(x, "sigmoid", x, 0.5, x, (-1, 1))
    paging = paged(dtype, 4096, 16, 8, 256, cap=50, lookahead=empty(4096, 1, dtype=torch.int32))
    for rotation in (None, rotary.Rotation(empty(1, 64), 256, 1)):
        rotary.rotate_and_store(empty(1, 4096), *[empty(1, 2048)] * 2, rotation, paging, 0)
    paged(dtype, 512, 64, 8, 64, sinks=empty(64))
    product(ops, Nibbles((64, 3420), 64), 64)
    product(ops, Bytes((64, 4096)), 64)
    for name in SCHEMES if is_thorough else ("Q4_K", "Q6_K", "awq", "fp8 in blocks"):
        product(ops, RandomCodes(name, 64, 4096), 1, *[64, 512] * is_thorough)
    experts(ops, plain, 4096)
    experts(ops, lambda *shape: RandomCodes("MXFP4", *shape), 1)


def main(capability, *thorough):
    target, run = GPUTarget("cuda", int(capability), 32), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=int, get_current_stream=int, get_current_target=lambda: target
        )
    )

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        # A pipelined load has a buffer of shared memory with a third axis, which comes first.
        buffers = re.findall(
            r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", compiled.asm["ttgir"]
        )
        found = {"kernel": kernel.__name__, "precision": precision, "buffers": [*map(int, buffers)]}
        sizes = {"shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
        print(json.dumps(found | sizes), flush=True)

    triton.JITFunction.run = compile_only
    for precision in ("bfloat16", "float16", "float32"):
        ops, dtype = CudaOps(Gpu(0), precision), getattr(torch, precision)
        each_kernel(ops, dtype)
        if precision == "bfloat16" or thorough:
            other_branches(ops, dtype, bool(thorough))
        if int(capability) >= 89 and precision != "float32":
            rounding = CudaOps(ops.gpu, precision, rounds_inputs=True)
            product(rounding, RandomCodes("fp8 in blocks", 128, 4096), 1, 512)


if __name__ == "__main__":
    with StandIn("meta", slots=512).installed():
        main(*sys.argv[1:])
