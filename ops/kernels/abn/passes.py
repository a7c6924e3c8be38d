"""The kernels that pass over the whole tensor.

Forward takes partial statistics, then normalises and activates. Backward takes partial gradient
sums, then the input's gradient.

They use no libdevice, which the interpreter lacks. Multiply-adds are written as `fma`: every
variant of a kernel must round alike, since backward and recomputation repeat forward's arithmetic.
"""

from typing import Any

import triton.language as tl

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
    TOTAL,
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
from leanseg.ops.runtime.triton_launch import inline, kernel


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
    """Writes y. It runs backwards, since `statistics` left the tensor's end in the cache."""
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


@inline
def read_channels(table: tl.tensor, x: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> Any:
    """Loads each channel's values for `recover`, and the factor that x̂ still lacks.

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
    """Writes dx. It runs backwards, since `gradient_sums` left the tensors' ends in the cache."""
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
