"""The two forward passes over the tensor: partial statistics, then normalise and activate."""

import triton.language as tl

from leanseg.ops.kernels.abn_triton_channels import (
    BIAS,
    COUNT,
    HIGH,
    INF,
    INVSTD,
    LOW,
    M2,
    MEAN,
    PART_MEAN,
    PART_ROWS,
    RESIDUAL_LOW,
    RESIDUAL_SQUARES,
    WEIGHT,
    assign_slots,
    row_of,
)
from leanseg.ops.kernels.abn_triton_math import activate, normalise
from leanseg.ops.kernels.abn_triton_tiles import (
    address,
    channel_min,
    channel_sum,
    find_work,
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


@kernel
def statistics(
    x: tl.tensor,
    residual: tl.tensor,  # or None
    partials: tl.tensor,  # [parts, PART_ROWS, channels]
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
    out = partials + part.to(tl.int64) * PART_ROWS * channels + channel
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        start, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        if start < stop:
            # Sums are taken about the first tile's mean. That tile is part of the data, so the
            # cancellation in M2 is bounded by the number of tiles, however large the mean is.
            sample_at, sampled, _ = locate(start, channel, outer, channels, inner, TILE, EDGE)
            sample = channel_sum(load(x, sample_at, sampled, TILE, EDGE), TILE)
            pivot = sample / tl.maximum(channel_sum(sampled.to(REAL), TILE), 1)
            counts = lanes(0, tl.int32, TILE, EDGE)
            sums = lanes(0, REAL, TILE, EDGE)
            squares, residual_squares = sums, sums
            low = lanes(INF, REAL, TILE, EDGE)
            negated_high, residual_low = low, low
            tile = start
            while tile < stop:
                offset, mask, _index = locate(tile, channel, outer, channels, inner, TILE, EDGE)
                value = load(x, offset, mask, TILE, EDGE)
                if residual is not None:
                    r = load(residual, offset, mask, TILE, EDGE)
                    residual_squares += tl.sum(stack(r * r, TILE), 1)
                    if ELU:
                        least = tl.min(stack(tl.where(mask, r, INF), TILE), 1)
                        residual_low = tl.minimum(residual_low, least)
                centred = tl.where(mask, value - spread(pivot, TILE), 0)
                counts += tl.sum(stack(mask.to(tl.int32), TILE), 1)
                sums += tl.sum(stack(centred, TILE), 1)
                squares += tl.sum(stack(centred * centred, TILE), 1)
                if ELU:
                    low = tl.minimum(low, tl.min(stack(tl.where(mask, value, INF), TILE), 1))
                    least = tl.min(stack(tl.where(mask, -value, INF), TILE), 1)
                    negated_high = tl.minimum(negated_high, least)
                tile += step
            count = channel_sum(counts.to(REAL), TILE)
            shift = channel_sum(sums, TILE) / tl.maximum(count, 1)
            m2 = channel_sum(squares, TILE) - shift * shift * count
            tl.store(out + COUNT * channels, count, exists)
            tl.store(out + PART_MEAN * channels, pivot + shift, exists)
            tl.store(out + M2 * channels, tl.where(m2 < 0, 0, m2), exists)
            tl.store(out + RESIDUAL_SQUARES * channels, channel_sum(residual_squares, TILE), exists)
            if ELU:
                tl.store(out + LOW * channels, channel_min(low, TILE), exists)
                tl.store(out + HIGH * channels, -channel_min(negated_high, TILE), exists)
                lowest = 0 if residual is None else channel_min(residual_low, TILE)
                tl.store(out + RESIDUAL_LOW * channels, lowest, exists)


@kernel
def apply(
    x: tl.tensor,
    residual: tl.tensor,  # or None
    y: tl.tensor,  # may be x
    table: tl.tensor,
    kept: tl.tensor,  # outer × capacity × inner; None, with the next two, to keep nothing
    slots: tl.tensor,
    report: tl.tensor,
    capacity: tl.int32,
    watch: tl.float32,
    stored_slope: tl.float64,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    parts: tl.int32,
    bulk_parts: tl.int32,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    """Goes through the tensor backwards, since its end is what `statistics` left in the cache."""
    slope = tl.full((), stored_slope, table.dtype.element_ty)
    part, first = find_work(channels, parts, TILE, True)
    channel = first + tl.arange(0, TILE.channels)
    mean = spread(row_of(table, MEAN, channel, channels), TILE)
    scale = row_of(table, INVSTD, channel, channels) * row_of(table, WEIGHT, channel, channels)
    scale = spread(scale, TILE)
    bias = spread(row_of(table, BIAS, channel, channels), TILE)
    if kept is not None:
        slot = assign_slots(table, report, first, channel, channels, capacity, watch)
        tl.store(slots + channel, slot, (channel < channels) & (part == 0))
        keeps = tl.max(slot, 0) >= 0
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        tile, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        while tile < stop:
            mirrored = stop - 1 - tile
            offset, mask, index = locate(mirrored, channel, outer, channels, inner, TILE, EDGE)
            stored = tl.load(address(x, offset, TILE, EDGE), mask, other=0.0)
            z = normalise(widen(stored, TILE), mean, scale, bias)
            if residual is not None:
                z += load(residual, offset, mask, TILE, EDGE)
            store(y, offset, mask, activate(z, slope, ELU), TILE, EDGE)
            if kept is not None:  # noqa: SIM102 (the first test is made at compile time)
                if keeps:
                    at = locate_kept(offset, index, channel, slot, channels, capacity, inner, TILE)
                    tl.store(kept + at, stored, mask & spread(slot >= 0, TILE))
            tile += step
