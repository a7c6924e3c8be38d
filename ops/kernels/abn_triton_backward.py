"""The two backward passes over the tensor: partial gradient sums, then the input's gradient."""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.abn_triton_channels import (
    BIAS,
    INVSTD,
    MEAN,
    NO_SLOT,
    OVERFLOWED,
    TOTAL,
    WEIGHT,
    row_of,
)
from leanseg.ops.kernels.abn_triton_math import invert, normalise
from leanseg.ops.kernels.abn_triton_tiles import (
    channel_sum,
    find_work,
    inline,
    kernel,
    lanes,
    load,
    locate,
    locate_kept,
    share,
    spread,
    stack,
    store,
    widen,
)


@inline
def read_channels(
    table: tl.tensor, slots: tl.tensor, channel: tl.tensor, channels: tl.tensor, TILE: tl.constexpr
) -> Any:
    """What `recover` needs of each channel, and γ/σ.

    x̂ = (source − centre)·factor, where the source is x if it was kept, and act⁻¹(y) − r if not.
    """
    slot = tl.full(channel.shape, NO_SLOT, tl.int32)
    if slots is not None:
        slot = tl.load(slots + channel, channel < channels, other=NO_SLOT)
    weight, bias = row_of(table, WEIGHT, channel, channels), row_of(table, BIAS, channel, channels)
    invstd = row_of(table, INVSTD, channel, channels)
    centre = tl.where(slot >= 0, row_of(table, MEAN, channel, channels), bias)
    factor = tl.where(slot >= 0, invstd, tl.where(weight == 0, 0, 1 / weight))
    special = tl.max((slot != NO_SLOT).to(tl.int32), 0) > 0
    scale = spread(invstd * weight, TILE)
    return (special, slot, spread(centre, TILE), spread(factor, TILE), spread(bias, TILE)), scale


@inline
def recover(
    tensors: tl.tuple,
    slopes: tl.tuple,
    per_channel: tl.tuple,
    scale: tl.tensor,
    place: tl.tuple,
    sizes: tl.tuple,
    residual: tl.tensor,
    kept: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
    ELU: tl.constexpr,
) -> Any:
    """dz and x̂ of one tile. dz is 0 outside the mask, and NaN in a channel that overflowed."""
    dy, y = tensors
    negative_slope, inverse_slope = slopes
    special, slot, centre, factor, bias = per_channel
    offset, mask, index, channel = place
    channels, capacity, inner = sizes
    gradient = load(dy, offset, mask, TILE, EDGE)
    output = load(y, offset, mask, TILE, EDGE)
    source = invert(output, inverse_slope, ELU)
    if residual is not None:
        r = load(residual, offset, mask, TILE, EDGE)
        source -= r
    derivative = tl.where(output > 0, 1, output + negative_slope if ELU else negative_slope)
    if kept is not None:  # noqa: SIM102 (the first test is made at compile time)
        if special:
            is_kept = spread(slot >= 0, TILE)
            at = locate_kept(offset, index, channel, slot, channels, capacity, inner, TILE)
            x = widen(tl.load(kept + at, mask & is_kept, other=0.0), TILE)
            z = normalise(x, centre, scale, bias)
            if residual is not None:
                z += r
            exact = tl.where(z > 0, 1, negative_slope * tl.exp(z) if ELU else negative_slope)
            source = tl.where(is_kept, x, source)
            derivative = tl.where(is_kept, exact, derivative)
            derivative = tl.where(spread(slot == OVERFLOWED, TILE), float("nan"), derivative)
    return gradient * derivative, (source - centre) * factor


@kernel
def gradient_sums(
    dy: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    kept: tl.tensor,  # None, with `slots`, if nothing was kept
    slots: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,  # [parts, 2, channels]
    capacity: tl.int32,
    negative_slope: tl.float64,  # dy/dz just below 0
    inverse_slope: tl.float64,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    parts: tl.int32,
    bulk_parts: tl.int32,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    REAL: tl.constexpr = table.dtype.element_ty
    slopes = tl.full((), negative_slope, REAL), tl.full((), inverse_slope, REAL)
    part, first = find_work(channels, parts, TILE, False)
    channel = first + tl.arange(0, TILE.channels)
    per_channel, scale = read_channels(table, slots, channel, channels, TILE)
    sizes = channels, capacity, inner
    out = partials + part.to(tl.int64) * 2 * channels + channel
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        start, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        if start < stop:
            sums = lanes(0, REAL, TILE, EDGE)
            products = sums
            tile = start
            while tile < stop:
                offset, mask, index = locate(tile, channel, outer, channels, inner, TILE, EDGE)
                place = offset, mask, index, channel
                dz, normalised = recover(
                    (dy, y),
                    slopes,
                    per_channel,
                    scale,
                    place,
                    sizes,
                    residual,
                    kept,
                    TILE,
                    EDGE,
                    ELU,
                )
                sums += tl.sum(stack(dz, TILE), 1)
                products += tl.sum(stack(dz * normalised, TILE), 1)
                tile += step
            tl.store(out, channel_sum(sums, TILE), channel < channels)
            tl.store(out + channels, channel_sum(products, TILE), channel < channels)


@kernel
def input_gradient(
    dy: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    kept: tl.tensor,  # None, with `slots`, if nothing was kept
    slots: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,  # [2, channels], or None with frozen statistics
    dx: tl.tensor,
    residual_gradient: tl.tensor,  # or None
    capacity: tl.int32,
    negative_slope: tl.float64,
    inverse_slope: tl.float64,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    parts: tl.int32,
    bulk_parts: tl.int32,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    """Goes backwards, since the tensors' ends are what `gradient_sums` left in the cache."""
    REAL: tl.constexpr = table.dtype.element_ty
    slopes = tl.full((), negative_slope, REAL), tl.full((), inverse_slope, REAL)
    part, first = find_work(channels, parts, TILE, True)
    channel = first + tl.arange(0, TILE.channels)
    per_channel, scale = read_channels(table, slots, channel, channels, TILE)
    sizes = channels, capacity, inner
    if sums is not None:
        count = tl.maximum(row_of(table, TOTAL, channel, channels), 1)
        mean_dz = spread(row_of(sums, 0, channel, channels) / count, TILE)
        mean_product = spread(row_of(sums, 1, channel, channels) / count, TILE)
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        tile, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        while tile < stop:
            mirrored = stop - 1 - tile
            offset, mask, index = locate(mirrored, channel, outer, channels, inner, TILE, EDGE)
            place = offset, mask, index, channel
            dz, normalised = recover(
                (dy, y), slopes, per_channel, scale, place, sizes, residual, kept, TILE, EDGE, ELU
            )
            if residual_gradient is not None:
                store(residual_gradient, offset, mask, dz, TILE, EDGE)
            if sums is not None:
                dz = dz - mean_dz - normalised * mean_product
            store(dx, offset, mask, scale * dz, TILE, EDGE)
            tile += step
