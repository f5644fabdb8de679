"""Inline PTX for Triton's interpreter, which has none: four instructions, from the PTX ISA."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def prmt(a, b, selectors):
    source, result = a | b << 32, 0
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = source >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, 255 * (byte >> 7), byte) << 8 * place
    return result


INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "shr.u32": np.right_shift,
    "prmt.b32": prmt,
}


def run(program, registers):
    declaration, *lines, _ = program.strip("{} ").split(";")
    assert declaration.startswith(".reg .b32")
    for line in lines:
        name, target, *sources = line.replace(",", " ").split()
        values = [np.uint64(int(x, 0)) if x[0].isdigit() else registers[x] for x in sources]
        registers[target] = INSTRUCTIONS[name](*values)
    return registers


def run_elementwise(program, constraints, arguments, dtypes, is_pure, pack):
    """Only from one tensor of bytes to two of float16, four elements at a time."""
    assert (constraints, dtypes, pack) == ("=r,=r,=r,=r,r", (tl.float16, tl.float16), 4)
    [data] = [np.ascontiguousarray(x.handle.data) for x in arguments]
    registers = run(program, {"$4": data.view(np.uint32).astype(np.uint64)})
    pairs = [np.stack([registers[f"${i}"], registers[f"${i + 1}"]], -1) for i in (0, 2)]
    outputs = [pair.astype(np.uint32).view(np.float16).reshape(data.shape) for pair in pairs]
    kind = tl.block_type(tl.float16, list(data.shape))
    return tuple(tl.tensor(TensorHandle(values, tl.float16), kind) for values in outputs)
