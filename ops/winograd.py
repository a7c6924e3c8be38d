"""Winograd's 3×3 convolution, for inference on a CPU.

F(2×2, 3×3) makes a tile of 2×2 outputs from 4×4 inputs with 16 products for each pair of channels,
where the plain way takes 36. A kernel turns the tiles into 16 matrices, torch multiplies each by
its transformed weights, and a second kernel turns the results into the map. Larger tiles would
save more, but round too coarsely in bfloat16.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from leanseg.ops.abn.backends import backend_name
from leanseg.ops.runtime.native import DTYPE_CODES, addresses, load_library

LEAST_CHANNELS, LEAST_TILES = 64, 32  # with fewer, the transforms cost more than they save
TILES_AT_ONCE = 256  # for each thread, so that the matrices stay in the cache
_G = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)


@cache
def _library() -> ctypes.CDLL:
    kernels, pointer = load_library("winograd"), ctypes.c_void_p
    kernels.winograd_spread.argtypes = [pointer, ctypes.c_int64, pointer, pointer]
    kernels.winograd_gather.argtypes = [pointer, ctypes.c_int64, *[pointer] * 4, ctypes.c_bool]
    return kernels


def _tiles_along(side: int, dilation: int) -> int:
    return side // (2 * dilation) * dilation + min(side % (2 * dilation), dilation)


def is_quicker(x: Tensor, outputs: int, dilation: int) -> bool:
    """Whether it beats a plain convolution of x, which skips the taps that fall on padding."""
    _, channels, height, width = x.shape
    tiles = _tiles_along(height, dilation) * _tiles_along(width, dilation)
    taps = (height + 2 * max(0, height - dilation)) * (width + 2 * max(0, width - dilation))
    is_large = min(channels, outputs) >= LEAST_CHANNELS and tiles >= LEAST_TILES
    return x.is_cpu and is_large and 24 * tiles < taps and backend_name(x.device) == "cpu"


def transformed(weight: Tensor) -> Tensor:
    """Turns outputs × inputs × 3 × 3 weights into 16 matrices of inputs × outputs."""
    g = weight.new_tensor(_G)
    with torch.autocast("cpu", enabled=False):
        flat = torch.kron(g, g) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    return flat.view(16, weight.shape[1], len(weight))


def convolve(
    x: Tensor, matrices: Tensor, bias: Tensor, dilation: int, residual: Tensor | None, relu: bool
) -> Tensor:
    """Convolves at stride 1, padded to keep the size, and adds the bias and any residual.

    `matrices` are from `transformed`, in x's dtype. The bias is float32, or float64 if x is.
    """
    (batch, inputs, height, width), outputs = x.shape, matrices.shape[2]
    x = x.contiguous(memory_format=torch.channels_last)
    y = x.new_empty(batch, height, width, outputs).permute(0, 3, 1, 2)
    if residual is not None:
        residual = residual.to(y).expand_as(y).contiguous(memory_format=torch.channels_last)
    grid = _tiles_along(height, dilation), _tiles_along(width, dilation)
    total = batch * grid[0] * grid[1]
    turns = max(1, round(total / (TILES_AT_ONCE * torch.get_num_threads())))
    step = -(-total // turns) | 1  # odd, or the 16 matrices would compete for the cache's sets
    for first in range(0, total, step):
        count = min(step, total - first)
        sizes = DTYPE_CODES[x.dtype], height, width, dilation, *grid, first, count
        tiles, spread = (ctypes.c_int64 * 8)(*sizes), x.new_empty(16, count, inputs)
        _library().winograd_spread(tiles, inputs, *addresses(x, spread))
        products = torch.bmm(spread, matrices, out=x.new_empty(16, count, outputs))
        _library().winograd_gather(tiles, outputs, *addresses(products, bias, residual, y), relu)
    return y
