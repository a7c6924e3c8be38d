"""The layer on the C++ kernels in kernels/abn/abn.cpp."""

import ctypes
from ctypes import c_bool, c_double, c_int64, c_void_p
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends import shapes_backend
from leanseg.ops.abn.backends.interface import Backward, Forward, Norm, Partial
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.runtime.native import DTYPE_CODES, addresses, load_library

_PARTS = 4  # the index of the number of parts in `_shape`


@cache
def library() -> ctypes.CDLL:
    kernels = load_library("abn")
    pointer: list[Any] = [c_void_p]
    kernels.abn_statistics.argtypes = pointer * 4
    kernels.abn_channel_table.argtypes = [
        *(c_void_p, c_bool, c_int64, c_int64),
        *pointer * 6,
        *(c_double, c_double, c_bool, c_void_p),
    ]
    kernels.abn_apply.argtypes = pointer * 6
    kernels.abn_gradient_sums.argtypes = [*pointer * 7, c_bool]
    kernels.abn_input_gradient.argtypes = pointer * 9
    return kernels


@lru_cache(maxsize=1024)
def _shape(geometry: Geometry, dtype: torch.dtype) -> "ctypes.Array[c_int64]":
    """Builds the kernels' `Shape`. Its parts depend on the geometry, never on the thread count."""
    outer, _, inner = geometry
    if inner > 1:  # channels run in parallel too
        parts = min(outer, 8, max(outer * inner // 512, 1))
    else:  # a power of two, so that it divides evenly among threads
        parts = 1 << min(max(outer // 256, 1).bit_length() - 1, 6)
    return (c_int64 * 5)(DTYPE_CODES[dtype], *geometry, parts)


@lru_cache(maxsize=256)
def _activation(activation: Activation) -> "ctypes.Array[c_double]":
    return (c_double * len(activation))(*activation)


def statistics(x: Tensor, geometry: Geometry, activation: Activation) -> Tensor:
    shape = _shape(geometry, x.dtype)
    size = (shape[_PARTS], Partial.ROWS, geometry.channels)
    partials = x.new_empty(size, dtype=statistics_dtype(x.dtype))
    library().abn_statistics(shape, _activation(activation), x.data_ptr(), partials.data_ptr())
    return partials


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    table = shapes_backend.channel_table(partials, norm, activation)  # only allocates it
    library().abn_channel_table(
        _activation(activation),
        table.dtype is torch.float64,
        table.shape[1],
        0 if partials is None else partials.shape[0],
        *addresses(partials, norm.weight, norm.bias),
        *addresses(norm.running_mean, norm.running_var, norm.batches),
        -1.0 if norm.momentum is None else norm.momentum,
        norm.eps,
        norm.batch_statistics,
        table.data_ptr(),
    )
    return table


def apply(call: Forward, y: Tensor) -> None:
    x, residual, table, geometry, activation = call
    tensors = addresses(x, residual, table, y)
    library().abn_apply(_shape(geometry, x.dtype), _activation(activation), *tensors)


def gradient_sums(call: Backward, centre: bool) -> Tensor:
    dy, x, y, table, geometry, activation = call
    sums = table.new_empty((3, geometry.channels))
    shape = _shape(geometry, dy.dtype)
    tensors = addresses(dy, x, y, table, sums)
    library().abn_gradient_sums(shape, _activation(activation), *tensors, centre)
    return sums


def input_gradient(call: Backward, sums: Tensor | None, dx: Tensor, dz: Tensor | None) -> None:
    dy, x, y, table, geometry, activation = call
    tensors = addresses(dy, x, y, table, sums, dx, dz)
    library().abn_input_gradient(_shape(geometry, dy.dtype), _activation(activation), *tensors)
