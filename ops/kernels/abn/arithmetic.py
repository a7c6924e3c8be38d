"""The activations and their inverses in Triton, without libdevice, which the interpreter lacks.

Multiply-adds are written as `fma`: every variant of a kernel must round alike, since backward
and recomputation repeat the forward arithmetic.
"""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.triton_jit import inline


@inline
def expm1(z: tl.tensor) -> Any:
    """exp(z) − 1 for z ≤ 0. Near 0 that form cancels, so a series takes over."""
    TERMS: tl.constexpr = 13 if z.dtype == tl.float64 else 6
    one = tl.full(z.shape, 1, z.dtype)
    series = one
    for k in tl.static_range(TERMS, 1, -1):
        series = tl.fma(series * z, tl.full(z.shape, 1.0 / k, z.dtype), one)
    return tl.where(z > -0.25, series * z, tl.exp(z) - 1)


@inline
def log1p(t: tl.tensor) -> Any:
    """log(1 + t) for t ≤ 0. It stays finite where ELU has saturated."""
    rounded = tl.maximum(1 + t, 1e-30)
    return tl.log(rounded) + tl.where(t > -0.5, (t - (rounded - 1)) / rounded, 0)


@inline
def normalise(x: tl.tensor, mean: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> Any:
    return tl.fma(x - mean, tl.broadcast_to(scale, x.shape), tl.broadcast_to(bias, x.shape))


@inline
def activate(z: tl.tensor, slope: tl.tensor, ELU: tl.constexpr) -> Any:
    # A slope of 0 gives +0 even for −inf, and NaN stays NaN: both as in ReLU.
    negative = slope * expm1(z) if ELU else tl.where(slope == 0, 0, slope * z)
    return tl.where(z <= 0, negative, z)


@inline
def invert(y: tl.tensor, inverse_slope: tl.tensor, ELU: tl.constexpr) -> Any:
    negative = y * inverse_slope
    if ELU:
        negative = log1p(negative)
    return tl.where(y > 0, y, negative)
