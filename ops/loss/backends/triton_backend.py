"""Launches the fused loss's Triton kernel. Nothing here waits for the device."""

import itertools
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanseg.ops.kernels.loss import cells
from leanseg.ops.loss.backends.interface import Call, working_dtype
from leanseg.ops.runtime.triton_launch import Launch


class Tile(NamedTuple):
    cells: int
    classes: int
    warps: int  # of 32 threads


def choose_tile(classes: int, dtype: torch.dtype) -> Tile:
    """Chooses the tile: one warp if it can hold the classes, so that softmax needs no barrier."""
    padded = max(2, triton.next_power_of_2(classes))
    per_warp = 64 if dtype == torch.float64 else 128  # values; twice as many still do not spill
    return Tile(min(32, max(1, per_warp // padded)), padded, max(1, padded // (2 * per_warp)))


@lru_cache(maxsize=1024)
def _launches(
    task: str,
    shape: torch.Size,
    size: torch.Size,
    strides: tuple[int, ...],
    gradient_strides: tuple[int, ...] | None,
    ignore: int,
    device: int,
    dtype: torch.dtype,
    label_dtype: torch.dtype,
) -> tuple[list[Launch], int]:
    """The launches of one kind of call, and the number of their programs."""
    batch, classes, height, width = shape
    double = dtype == torch.float64
    tile = choose_tile(classes, dtype)
    step = 1 if gradient_strides is None else 2
    sizes = (ignore, *shape, *size[1:], *strides, *(gradient_strides or strides))
    code = getattr(cells, task.upper()).value
    constants = code, step == 2, tl.float64 if double else tl.float32, tile.cells, tile.classes
    # Given no limit, the assembler spills a few of the focal loss's values to reach a round number.
    limits = 32 * tile.warps, 255 if task == "focal" else None  # threads, registers
    launches, earlier = [], 0
    for row, column in itertools.product(range(-1, step - 1), repeat=2):
        rows, columns = len(range(row, height, step)), len(range(column, width, step))
        programs = triton.cdiv(batch * rows * columns, tile.cells)
        last = (*sizes, row, column, rows, columns, earlier, *constants)
        launches.append(Launch(cells.loss_kernel, device, programs, last, *limits))
        earlier += programs
    return launches, earlier


def run(call: Call) -> Tensor:
    task, logits, labels, ignore, table, gradient, focus = call
    strides = logits.stride(), None if gradient is None else gradient.stride()
    dtypes, sums = (logits.dtype, labels.dtype), call.count_of_sums()
    launches, programs = _launches(
        task, logits.shape, labels.shape, *strides, ignore, logits.get_device(), *dtypes
    )
    partials = torch.empty(programs, sums, dtype=working_dtype(logits), device=logits.device)
    for launch in launches:
        launch(logits, labels, table, gradient, partials if sums else None, *focus)
    return partials.sum(0) if sums else partials
