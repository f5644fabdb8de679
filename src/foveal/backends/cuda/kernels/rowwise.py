"""Norms, and elementwise work such as a product's bias, activation, gate and residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends import ops
from foveal.backends.cuda.kernels import FUSED
from foveal.backends.ops import UNBOUNDED, Activation

TILE_VALUES = 2048
SWIGLU_LIMIT = tl.constexpr(ops.SWIGLU_LIMIT)


def norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns x + addend and norm(x + addend) + residual: LayerNorm with a bias, else RMSNorm."""
    total = x if addend is None else x.new_empty(x.shape, dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=dtype)
    width, columns = len(weight), triton.next_power_of_2(len(weight))
    heads, rows = x.shape[1] // width, max(1, TILE_VALUES // columns)
    _norm[(triton.cdiv(len(x) * heads, rows),)](
        *strided(x),
        *strided(addend),
        *strided(residual),
        weight,
        bias,
        total,
        out,
        len(x) * heads,
        epsilon,
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=4 if columns <= TILE_VALUES else 8,
        **FUSED,
    )
    return total, out


def epilogue(
    product: Tensor,
    bias: Tensor | None,
    activation: Activation,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype,
    factor: Tensor | None = None,
    scale: float = 1.0,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Tensor:
    """Does what `Ops.linear` does after its product, and then what `Ops.elementwise` adds."""
    width = product.shape[1] // (2 if gated else 1)
    out = product.new_empty(len(product), width, dtype=dtype)
    columns = min(TILE_VALUES // 2, triton.next_power_of_2(width))
    rows = TILE_VALUES // 2 // columns
    _epilogue[triton.cdiv(len(out), rows), triton.cdiv(width, columns)](
        *strided(product),
        factor,
        0 if factor is None or len(factor) == 1 else factor.stride(0),
        *strided(residual),
        bias,
        out,
        len(out),
        float(scale),
        *((None, None) if bounds == UNBOUNDED else map(float, bounds)),
        FACTOR_RUN=1 if factor is None else width // factor.shape[1],
        WIDTH=width,
        ACTIVATION=activation,
        GATED=gated,
        ROWS=rows,
        COLUMNS=columns,
        **FUSED,
    )
    return out


def strided(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(0)


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    vector = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    row, column = vector // HEADS, vector % HEADS * WIDTH + channel
    live = (vector < count) & (channel < WIDTH)

    y = tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32)
    if addend is not None:
        y += tl.load(addend + row * addend_stride + column, live, 0.0).to(tl.float32)
        tl.store(total + vector * WIDTH + channel, y, live)
    if bias is not None:
        y = tl.where(live, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + epsilon)
    y *= tl.load(weight + channel, channel < WIDTH, 0.0)
    if bias is not None:
        y += tl.load(bias + channel, channel < WIDTH, 0.0)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + vector * WIDTH + channel, y, live)


@triton.jit(do_not_specialize=["count"])
def _epilogue(
    product: tl.tensor,
    product_stride: tl.tensor,
    factor: tl.tensor,
    factor_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    FACTOR_RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < count) & (column < WIDTH)

    y = tl.load(product + row * product_stride + column, live, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0)
    y = _activated(y, ACTIVATION) * scale
    if GATED:
        up = tl.load(product + row * product_stride + WIDTH + column, live, 0.0)
        if bias is not None:
            up += tl.load(bias + WIDTH + column, column < WIDTH, 0.0)
        if ACTIVATION == "clamped_swiglu":
            up = _clamped(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        y *= up
    if factor is not None:
        y *= tl.load(factor + row * factor_stride + column // FACTOR_RUN, live, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, live, 0.0).to(tl.float32)
    if least is not None:
        y = _clamped(y, least, most)
    tl.store(out + row * WIDTH + column, y, live)


@triton.jit
def _clamped(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """NaN stays NaN, so that a broken row fails."""
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > SWIGLU_LIMIT, SWIGLU_LIMIT, x)
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x
