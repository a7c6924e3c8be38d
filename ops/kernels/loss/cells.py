"""The fused loss's Triton kernel. loss/backends/interface.py defines the cells that it works on.

A program holds the four corner logits of a few cells in registers and walks over their pixels, so
memory sees only the low-resolution logits, their gradient and the labels. Cells two apart share no
corner. The gradient therefore takes four launches, one for each parity of row and column, and
needs no atomics.

One binary serves every size and layout. Triton 3.6 adds two to four layout conversions to its
loops, which 3.8 does not need.
"""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.loss.focal import focal_terms
from leanseg.ops.runtime.triton_launch import inline, kernel

CROSS_ENTROPY = tl.constexpr(0)
DICE_SUMS = tl.constexpr(1)
DICE_GRADIENT = tl.constexpr(2)
ARGMAX = tl.constexpr(3)
FOCAL = tl.constexpr(4)
LEAST_LOGIT = tl.constexpr(-1e36)  # as in interface.py


@inline
def _first_pixel(cell: tl.tensor, size: tl.tensor, full: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(full * (2 * cell + 1) + size - 1, 0) // (2 * size), full)


@inline
def _axis(cell: tl.tensor, size: tl.tensor, full: tl.tensor, FLOAT: tl.constexpr) -> Any:
    """A cell's logits and pixels. At its pixel k, the second logit weighs start + k·step."""
    first = _first_pixel(cell, size, full)
    count = (_first_pixel(cell + 1, size, full) - first).to(tl.int32)
    inner = (cell >= 0) & (cell < size - 1)
    start = ((2 * first + 1) * size - full * (2 * cell + 1)).to(FLOAT) / (2 * full).to(FLOAT)
    step = size.to(FLOAT) / full.to(FLOAT)
    low = tl.maximum(cell, 0)
    return low, inner, first, count, tl.where(inner, start, 0.0), tl.where(inner, step, 0.0)


@inline
def _logits(pointer: tl.tensor, mask: tl.tensor, FLOAT: tl.constexpr) -> Any:
    z = tl.load(pointer, mask=mask, other=0.0).to(FLOAT)
    return tl.where(z < LEAST_LOGIT, LEAST_LOGIT, z)  # not tl.maximum, which would drop NaN


@inline
def _add(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, tl.load(pointer, mask=mask, other=0.0) + value, mask=mask)


# One binary serves every size and layout, so the self-check tests the very code that later runs.
@kernel
def loss_kernel(
    logits: tl.tensor,  # [batch, classes, height, width], by the strides
    labels: tl.tensor,  # [batch, full_height, full_width]; written by ARGMAX
    table: tl.tensor,  # weights [classes, 3], or for DICE_GRADIENT slopes [classes, 2]
    gradient: tl.tensor,  # as logits, by the d_ strides
    sums: tl.tensor,  # by program. CROSS_ENTROPY: [3]. FOCAL: [4]. DICE_SUMS: [3·classes + 1]
    exponent: tl.float64,  # these two are FOCAL's
    least_odds: tl.float64,
    ignore: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    full_height: tl.tensor,
    full_width: tl.tensor,
    image_stride: tl.tensor,
    class_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    d_image_stride: tl.tensor,
    d_class_stride: tl.tensor,
    d_row_stride: tl.tensor,
    d_column_stride: tl.tensor,
    first_row: tl.tensor,  # this launch takes rows × columns cells of each image, from this one
    first_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    earlier: tl.tensor,  # programs in the launches before this one, whose sums come first
    TASK: tl.constexpr,
    GRADIENT: tl.constexpr,  # if so, every second cell
    FLOAT: tl.constexpr,
    CELLS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    # Tiles are CLASSES × CELLS. Triton spreads the last axis over a warp's threads, so a thread has
    # one cell and several of its classes, and a softmax takes few shuffles.
    program = tl.program_id(0).to(tl.int64)
    cell = program * CELLS + tl.arange(0, CELLS)[None, :]
    c = tl.arange(0, CLASSES)[:, None]
    is_class = c < classes
    image = cell // columns // rows
    row = first_row + cell // columns % rows * (1 + GRADIENT)
    column = first_column + cell % columns * (1 + GRADIENT)
    top, two_rows, y0, tall, fy0, dfy = _axis(row, height, full_height, FLOAT)
    left, two_columns, x0, wide, fx0, dfx = _axis(column, width, full_width, FLOAT)
    wide = tl.where(image < batch, wide, 0)
    live = (wide > 0) & (tall > 0) & is_class

    at = logits + image * image_stride + top * row_stride + left * column_stride
    at += c.to(tl.int64) * class_stride
    down, right = tl.where(two_rows, row_stride, 0), tl.where(two_columns, column_stride, 0)
    z00 = _logits(at, live, FLOAT)
    z01 = _logits(at + right, live, FLOAT)
    z10 = _logits(at + down, live, FLOAT)
    z11 = _logits(at + down + right, live, FLOAT)
    corner = labels + (image * full_height + y0) * full_width + x0

    if TASK != DICE_SUMS and TASK != ARGMAX:
        # The table's second column, which all pixels share. Loaded as a whole tile, or the compiler
        # gives it another layout and converts between the two at every pixel.
        second = table + c * (2 if TASK == DICE_GRADIENT else 3) + 1
        shared = tl.load(tl.broadcast_to(second, (CLASSES, CELLS)), mask=is_class, other=0.0)
        shared_sum = tl.sum(shared, 0, keep_dims=True)
    zero = tl.zeros((CLASSES, CELLS), FLOAT)
    d00, d01, d10, d11 = zero, zero, zero, zero
    losses, overlap, predicted, labelled = zero, zero, zero, zero
    weights = tl.zeros((1, CELLS), FLOAT)
    focal_losses, kept_weights = weights, weights
    bad = tl.zeros((1, CELLS), tl.int32)

    i = 0
    while i < tl.cdiv(full_width, width):
        fx = fx0 + i * dfx
        upper = z00 + fx * (z01 - z00)
        rise = z10 + fx * (z11 - z10) - upper
        d_both, d_lower = zero, zero
        pixel = corner + i
        j = 0
        while j < tl.cdiv(full_height, height):
            fy = fy0 + j * dfy
            z = upper + fy * rise
            inside = (i < wide) & (j < tall)
            if TASK == ARGMAX:
                best = tl.argmax(tl.where(is_class, z, float("-inf")), 0, keep_dims=True)
                best = tl.minimum(best, classes - 1)  # NaN could let a padding lane win
                tl.store(pixel, best.to(labels.dtype.element_ty), mask=inside)
            else:
                label = tl.load(pixel, mask=inside, other=0).to(tl.int64)
                wanted = inside & (label != ignore)
                counted = wanted & (label >= 0) & (label < classes)
                bad += (wanted != counted).to(tl.int32)
                own_class = tl.where(counted, label, -1).to(tl.int32)
                z = tl.where(counted, z, 0.0)
                if TASK != FOCAL:
                    z -= tl.max(tl.where(is_class, z, float("-inf")), 0, keep_dims=True)
                    e = tl.exp(tl.where(is_class, z, float("-inf")))
                    total = tl.sum(e, 0, keep_dims=True)
                    p = e * tl.where(counted, 1 / total, 0.0)
                if TASK == FOCAL:
                    hard = tl.load(table + 3 * own_class, mask=counted, other=0.0)
                    weight = tl.load(table + 3 * own_class + 2, mask=counted, other=0.0)
                    own, other = c == own_class, is_class & (c != own_class)
                    gamma, least = tl.full((), exponent, FLOAT), tl.full((), least_odds, FLOAT)
                    loss, kept, dz = focal_terms(
                        z, own, other, shared, counted, hard, shared_sum, gamma, least
                    )
                    focal_losses += loss
                    weights += weight
                    kept_weights += tl.where(kept, weight, 0.0)
                elif TASK == CROSS_ENTROPY:
                    hard = tl.load(table + 3 * own_class, mask=counted, other=0.0)
                    weights += tl.load(table + 3 * own_class + 2, mask=counted, other=0.0)
                    target = tl.where(c == own_class, hard, 0.0) + tl.where(counted, shared, 0.0)
                    losses += target * (tl.log(total) - z)
                    dz = p * (hard + shared_sum) - target
                elif TASK == DICE_GRADIENT:
                    by_overlap = tl.load(table + 2 * own_class, mask=counted, other=0.0)
                    dz = p * (tl.where(c == own_class, by_overlap, 0.0) + shared)
                    dz -= p * tl.sum(dz, 0, keep_dims=True)
                else:
                    overlap += tl.where(c == own_class, p, 0.0)
                    predicted += p
                    labelled += (c == own_class).to(FLOAT)
                if GRADIENT:
                    d_both += dz
                    d_lower += fy * dz
            pixel += full_width
            j += 1
        if GRADIENT:
            d_upper = d_both - d_lower
            d00 += (1 - fx) * d_upper
            d01 += fx * d_upper
            d10 += (1 - fx) * d_lower
            d11 += fx * d_lower
        i += 1

    if GRADIENT:
        to = gradient + image * d_image_stride + top * d_row_stride + left * d_column_stride
        to += c.to(tl.int64) * d_class_stride
        _add(to, d00, live)
        _add(to + d_column_stride, d01, live & two_columns)
        _add(to + d_row_stride, d10, live & two_rows)
        _add(to + d_row_stride + d_column_stride, d11, live & two_rows & two_columns)
    program += earlier
    if TASK == CROSS_ENTROPY:
        tl.store(sums + 3 * program, tl.sum(losses))
        tl.store(sums + 3 * program + 1, tl.sum(weights))
        tl.store(sums + 3 * program + 2, tl.sum(bad).to(FLOAT))
    elif TASK == FOCAL:
        tl.store(sums + 4 * program, tl.sum(focal_losses))
        tl.store(sums + 4 * program + 1, tl.sum(weights))
        tl.store(sums + 4 * program + 2, tl.sum(bad).to(FLOAT))
        tl.store(sums + 4 * program + 3, tl.sum(kept_weights))
    elif TASK == DICE_SUMS:
        mine = sums + program * (3 * classes + 1)
        tl.store(mine + 3 * c, tl.sum(overlap, 1, keep_dims=True), mask=is_class)
        tl.store(mine + 3 * c + 1, tl.sum(predicted, 1, keep_dims=True), mask=is_class)
        tl.store(mine + 3 * c + 2, tl.sum(labelled, 1, keep_dims=True), mask=is_class)
        tl.store(mine + 3 * classes, tl.sum(bad).to(FLOAT))
