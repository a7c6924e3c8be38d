"""The two forward passes over the tensor: partial statistics, then normalise and activate."""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.abn.arithmetic import activate, normalise
from leanseg.ops.kernels.abn.channels import (
    BIAS,
    COUNT,
    HIGH,
    INF,
    INVSTD,
    LOW,
    M2,
    MEAN,
    MEAN_REST,
    OWN_ROWS,
    PART_MEAN,
    WEIGHT,
    row_of,
)
from leanseg.ops.kernels.abn.tiles import (
    after_loads,
    channel_min,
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
def lower(least: tl.tensor, tile: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> Any:
    return tl.minimum(least, tl.min(stack(tl.where(mask, tile, INF), TILE), 1))


@kernel
def statistics(
    x: tl.tensor,
    partials: tl.tensor,  # [parts, OWN_ROWS, channels]
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    parts: tl.int32,
    bulk_parts: tl.int32,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    REAL: tl.constexpr = partials.dtype.element_ty
    part, first = find_work(channels, parts, TILE, False)
    channel = first + tl.arange(0, TILE.channels)
    exists = channel < channels
    out = partials + part.to(tl.int64) * OWN_ROWS * channels + channel
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        start, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        if start < stop:
            # Sums are taken about the first tile's mean. That tile is part of the data, so the
            # cancellation in M2 is bounded by the number of tiles, however large the mean is.
            offset, mask, n = locate(start, channel, outer, channels, inner, TILE, EDGE)
            pivot = channel_sum(widen(load(x, offset, mask, TILE, EDGE), TILE), TILE) / n.to(REAL)
            seen = tl.full((), 0, tl.int64)
            sums = lanes(0, REAL, TILE, EDGE)
            squares = sums
            low = lanes(INF, REAL, TILE, EDGE)
            negated_high = low
            tile = start
            while tile < stop:
                place = locate(tile, channel, outer, channels, inner, TILE, EDGE)
                live = place[1]
                stored = load(x, place[0], live, TILE, EDGE)
                if after_loads(place):
                    value = widen(stored, TILE)
                    centred = tl.where(live, value - spread(pivot, TILE), 0)
                    sums += tl.sum(stack(centred, TILE), 1)
                    squares += tl.sum(stack(centred * centred, TILE), 1)
                    if ELU:
                        low = lower(low, value, live, TILE)
                        negated_high = lower(negated_high, -value, live, TILE)
                seen += place[2]
                tile += step
            total = seen.to(REAL)
            shift = channel_sum(sums, TILE) / total
            m2 = channel_sum(squares, TILE) - shift * shift * total
            tl.store(out + COUNT * channels, total, exists)
            tl.store(out + PART_MEAN * channels, pivot + shift, exists)
            tl.store(out + MEAN_REST * channels, (pivot - (pivot + shift)) + shift, exists)
            tl.store(out + M2 * channels, tl.where(m2 < 0, 0, m2), exists)
            if ELU:
                tl.store(out + LOW * channels, channel_min(low, TILE), exists)
                tl.store(out + HIGH * channels, -channel_min(negated_high, TILE), exists)


@kernel
def apply(
    x: tl.tensor,
    residual: tl.tensor,  # or None
    y: tl.tensor,  # may be x
    table: tl.tensor,
    negative_slope: tl.float64,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    parts: tl.int32,
    bulk_parts: tl.int32,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    """Goes through the tensor backwards, since its end is what `statistics` left in the cache."""
    slope = tl.full((), negative_slope, table.dtype.element_ty)
    part, first = find_work(channels, parts, TILE, True)
    channel = first + tl.arange(0, TILE.channels)
    mean = spread(row_of(table, MEAN, channel, channels), TILE)
    scale = row_of(table, INVSTD, channel, channels) * row_of(table, WEIGHT, channel, channels)
    scale = spread(scale, TILE)
    bias = spread(row_of(table, BIAS, channel, channels), TILE)
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        tile, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        while tile < stop:
            place = locate(stop - 1 - tile, channel, outer, channels, inner, TILE, EDGE)
            offset, mask = place[0], place[1]
            stored = load(x, offset, mask, TILE, EDGE)
            if residual is not None:
                r = load(residual, offset, mask, TILE, EDGE)
            if after_loads(place):
                z = normalise(widen(stored, TILE), mean, scale, bias)
                if residual is not None:
                    z += widen(r, TILE)
                store(y, offset, mask, activate(z, slope, ELU), TILE, EDGE)
            tile += step
