"""The two backward passes over the tensor: partial gradient sums, then the input's gradient."""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.abn.arithmetic import invert, normalise
from leanseg.ops.kernels.abn.channels import BIAS, INVSTD, MEAN, TOTAL, WEIGHT, row_of
from leanseg.ops.kernels.abn.tiles import (
    after_loads,
    channel_sum,
    find_work,
    lanes,
    load,
    locate,
    share,
    spread,
    stack,
    store,
    widen,
)
from leanseg.ops.kernels.triton_jit import inline, kernel


@inline
def read_channels(table: tl.tensor, x: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> Any:
    """What `recover` needs of each channel, and the factor that x̂ still lacks.

    x̂ = (source − centre)·factor, where the source is x if it is given, and act⁻¹(y) if not.
    """
    weight, bias = row_of(table, WEIGHT, channel, channels), row_of(table, BIAS, channel, channels)
    invstd = row_of(table, INVSTD, channel, channels)
    if x is None:
        centre, factor = bias, 1 / weight
    else:
        centre, factor = row_of(table, MEAN, channel, channels), invstd
    return (centre, invstd * weight, bias), factor


@inline
def fetch(
    place: tl.tuple,
    dy: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """A tile's dy, x and y as stored. dy stands in for a missing one."""
    offset, mask = place[0], place[1]
    gradient = load(dy, offset, mask, TILE, EDGE)
    stored_x, stored_y = gradient, gradient
    if x is not None:
        stored_x = load(x, offset, mask, TILE, EDGE)
    if y is not None:
        stored_y = load(y, offset, mask, TILE, EDGE)
    return gradient, stored_x, stored_y


@inline
def recover(
    loaded: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    per_channel: tl.tuple,
    slopes: tl.tuple,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> Any:
    """A tile's dz, which is 0 outside its mask, and its x̂ without the factor."""
    gradient = widen(loaded[0], TILE)
    centre, scale, bias = per_channel
    slope, inverse_slope = slopes
    centre = spread(centre, TILE)
    if x is None:
        source = invert(widen(loaded[2], TILE), inverse_slope, ELU)
    else:
        source = widen(loaded[1], TILE)
    if y is None:
        signed = normalise(source, centre, spread(scale, TILE), spread(bias, TILE))
        if ELU:
            slope = slope * tl.exp(tl.minimum(signed, 0))
    else:
        signed = widen(loaded[2], TILE)
        if ELU:
            slope = signed + slope
    negative = gradient * slope
    if not ELU:  # ReLU stops even an infinite gradient
        negative = tl.where(slope == 0, 0, negative)
    return tl.where(signed > 0, gradient, negative), source - centre


@kernel
def gradient_sums(
    dy: tl.tensor,
    x: tl.tensor,  # x or y may be None
    y: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,  # [parts, 3, channels]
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
    per_channel, factor = read_channels(table, x, channel, channels)
    out = partials + part.to(tl.int64) * 3 * channels + channel
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        start, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        if start < stop:
            sums = lanes(0, REAL, TILE, EDGE)
            products, recovered = sums, sums
            tile = start
            while tile < stop:
                place = locate(tile, channel, outer, channels, inner, TILE, EDGE)
                loaded = fetch(place, dy, x, y, TILE, EDGE)
                if after_loads(place):
                    dz, centred = recover(loaded, x, y, per_channel, slopes, TILE, ELU)
                    sums += tl.sum(stack(dz, TILE), 1)
                    products += tl.sum(stack(dz * centred, TILE), 1)
                    recovered += tl.sum(stack(tl.where(place[1], centred, 0), TILE), 1)
                tile += step
            exists = channel < channels
            tl.store(out, channel_sum(sums, TILE), exists)
            tl.store(out + channels, channel_sum(products, TILE) * factor, exists)
            tl.store(out + 2 * channels, channel_sum(recovered, TILE) * factor, exists)


@kernel
def input_gradient(
    dy: tl.tensor,
    x: tl.tensor,  # x or y may be None
    y: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,  # [3, channels], or None with frozen statistics
    dx: tl.tensor,  # may be x or y
    residual_gradient: tl.tensor,  # or None. It may be y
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
    per_channel, factor = read_channels(table, x, channel, channels)
    scale = spread(per_channel[1], TILE)
    if sums is not None:
        count = tl.maximum(row_of(table, TOTAL, channel, channels), 1)
        mean_dz = spread(row_of(sums, 0, channel, channels) / count, TILE)
        pull = spread(row_of(sums, 1, channel, channels) / count * factor, TILE)
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        tile, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        while tile < stop:
            place = locate(stop - 1 - tile, channel, outer, channels, inner, TILE, EDGE)
            loaded = fetch(place, dy, x, y, TILE, EDGE)
            if after_loads(place):
                offset, mask = place[0], place[1]
                dz, centred = recover(loaded, x, y, per_channel, slopes, TILE, ELU)
                if residual_gradient is not None:
                    store(residual_gradient, offset, mask, dz, TILE, EDGE)
                if sums is not None:
                    dz = dz - mean_dz - centred * pull
                store(dx, offset, mask, scale * dz, TILE, EDGE)
            tile += step
