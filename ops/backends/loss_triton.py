"""Launches the fused loss's Triton kernel. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanseg.ops.backends.loss_interface import working_dtype
from leanseg.ops.kernels import loss_triton as kernels


class Tile(NamedTuple):
    cells: int
    classes: int
    warps: int


def choose_tile(classes: int, dtype: torch.dtype) -> Tile:
    """One warp where it can hold the classes, so that no pixel's softmax needs a barrier."""
    padded = max(2, triton.next_power_of_2(classes))
    share = 64 if dtype == torch.float64 else 128  # of a warp; twice this still does not spill
    return Tile(min(32, max(1, share // padded)), padded, max(1, padded // (2 * share)))


def _launch(
    task: Any,
    logits: Tensor,
    labels: Tensor,
    *,
    ignore: int = 0,
    table: Tensor | None = None,
    gradient: Tensor | None = None,
    sums: int = 0,
) -> Tensor:
    """Returns the `sums` numbers that each program writes, added over the programs."""
    batch, classes, height, width = logits.shape
    dtype = working_dtype(logits)
    tile = choose_tile(classes, dtype)
    step = 1 if gradient is None else 2
    launches = [
        (row, column, len(range(row, height, step)), len(range(column, width, step)))
        for row in range(-1, step - 1)
        for column in range(-1, step - 1)
    ]
    programs = [triton.cdiv(batch * rows * columns, tile.cells) for *_, rows, columns in launches]
    partials = logits.new_empty((sum(programs), sums), dtype=dtype)
    with torch.cuda.device_of(logits):
        for cells, part in zip(launches, partials.split(programs), strict=True):
            kernels.loss_kernel[(len(part),)](
                logits,
                labels,
                table,
                gradient,
                part if sums else None,
                ignore,
                *logits.shape,
                *labels.shape[1:],
                *logits.stride(),
                *(logits if gradient is None else gradient).stride(),
                *cells,
                TASK=task.value,
                GRADIENT=gradient is not None,
                FLOAT=tl.float64 if dtype == torch.float64 else tl.float32,
                CELLS=tile.cells,
                CLASSES=tile.classes,
                num_warps=tile.warps,
            )
    return partials.sum(0)


def cross_entropy(
    logits: Tensor, target: Tensor, ignore: int, weights: Tensor, gradient: Tensor | None
) -> Tensor:
    task = kernels.CROSS_ENTROPY
    return _launch(task, logits, target, ignore=ignore, table=weights, gradient=gradient, sums=3)


def dice_sums(logits: Tensor, target: Tensor, ignore: int) -> tuple[Tensor, Tensor]:
    sums = _launch(kernels.DICE_SUMS, logits, target, ignore=ignore, sums=3 * logits.shape[1] + 1)
    return sums[:-1].view(-1, 3), sums[-1]


def dice_gradient(
    logits: Tensor, target: Tensor, ignore: int, slopes: Tensor, gradient: Tensor
) -> None:
    _launch(kernels.DICE_GRADIENT, logits, target, ignore=ignore, table=slopes, gradient=gradient)


def argmax(logits: Tensor, labels: Tensor) -> None:
    _launch(kernels.ARGMAX, logits, labels)
