"""The two backward passes over the tensor: partial gradient sums, then the input's gradient."""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.abn.arithmetic import invert, normalise
from leanseg.ops.kernels.abn.channels import (
    BIAS,
    GAIN,
    INVSTD,
    MEAN,
    NO_SLOT,
    OVERFLOWED,
    TOTAL,
    WEIGHT,
    row_of,
)
from leanseg.ops.kernels.abn.tiles import (
    after_loads,
    channel_sum,
    find_work,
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
from leanseg.ops.kernels.triton_jit import inline, kernel


@inline
def read_channels(
    table: tl.tensor, slots: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> Any:
    """What `recover` needs of each channel, the factor that x̂ still lacks, and a poison.

    x̂ = (source − centre)·factor, where the source is x if it was kept, and act⁻¹(y) − r if not.
    The poison is NaN in a channel that overflowed, and 0 in the others.
    """
    slot = tl.full(channel.shape, NO_SLOT, tl.int32)
    if slots is not None:
        slot = tl.load(slots + channel, channel < channels, other=NO_SLOT)
    weight, bias = row_of(table, WEIGHT, channel, channels), row_of(table, BIAS, channel, channels)
    gain = row_of(table, GAIN, channel, channels)
    centre = tl.where(slot >= 0, row_of(table, MEAN, channel, channels), bias)
    factor = tl.where(slot >= 0, gain, tl.where((weight == 0) | (gain == 0), 0, 1 / weight))
    poison = tl.where(slot == OVERFLOWED, float("nan"), 0.0).to(weight.dtype)
    return (slot, centre, gain * weight, bias), factor, poison


@inline
def fetch(
    tile: tl.tensor,
    inputs: tl.tuple,
    residual: tl.tensor,
    kept: tl.tensor,
    slot: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """A tile's place, and its dy, y, r and kept x as stored. A missing one is zeros."""
    dy, y, channel, outer, channels, inner, capacity = inputs
    place = locate(tile, channel, outer, channels, inner, TILE, EDGE)
    offset, mask = place[0], place[1]
    gradient, output = load(dy, offset, mask, TILE, EDGE), load(y, offset, mask, TILE, EDGE)
    r = tl.full(output.shape, 0, output.dtype)
    x = r
    if residual is not None:
        r = load(residual, offset, mask, TILE, EDGE)
    if kept is not None:  # noqa: SIM102 (the first test is made at compile time)
        # A channels_last block nearly always has a kept channel, so it skips the test.
        if not TILE.planes or tl.max(slot, 0) >= 0:
            at, readable = locate_kept(
                kept, place, channel, slot, (channels, inner, capacity), TILE
            )
            x = tl.load(at, readable, other=0.0)
    return place, (gradient, output, r, x)


@inline
def recover(
    loaded: tl.tuple,
    per_channel: tl.tuple,
    slopes: tl.tuple,
    TILE: tl.constexpr,
    ELU: tl.constexpr,
) -> Any:
    """A tile's dz, which is 0 outside its mask, and its x̂ without the factor."""
    gradient, y, r = widen(loaded[0], TILE), widen(loaded[1], TILE), widen(loaded[2], TILE)
    slot, centre, scale, bias = per_channel
    slope, inverse_slope = slopes
    is_kept, centre = spread(slot, TILE) >= 0, spread(centre, TILE)
    source = tl.where(is_kept, widen(loaded[3], TILE), invert(y, inverse_slope, ELU) - r)
    if ELU:  # in a kept channel, y may have saturated
        z = normalise(source, centre, spread(scale, TILE), spread(bias, TILE)) + r
        slope = tl.where(is_kept, slope * tl.exp(tl.minimum(z, 0)), y + slope)
    negative = gradient * slope
    if not ELU:  # ReLU stops even an infinite gradient
        negative = tl.where(slope == 0, 0, negative)
    return tl.where(y > 0, gradient, negative), source - centre


@kernel
def gradient_sums(
    dy: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    kept: tl.tensor,  # None, with `slots`, if nothing was kept
    slots: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,  # [parts, 3, channels]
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
    per_channel, factor, poison = read_channels(table, slots, channel, channels)
    inputs = dy, y, channel, outer, channels, inner, capacity
    out = partials + part.to(tl.int64) * 3 * channels + channel
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        start, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        if start < stop:
            sums = lanes(0, REAL, TILE, EDGE)
            products, recovered = sums, sums
            tile = start
            while tile < stop:
                place, loaded = fetch(tile, inputs, residual, kept, per_channel[0], TILE, EDGE)
                if after_loads(place):
                    dz, centred = recover(loaded, per_channel, slopes, TILE, ELU)
                    sums += tl.sum(stack(dz, TILE), 1)
                    products += tl.sum(stack(dz * centred, TILE), 1)
                    recovered += tl.sum(stack(tl.where(place[1], centred, 0), TILE), 1)
                tile += step
            exists = channel < channels
            tl.store(out, channel_sum(sums, TILE) + poison, exists)
            tl.store(out + channels, channel_sum(products, TILE) * factor + poison, exists)
            tl.store(out + 2 * channels, channel_sum(recovered, TILE) * factor, exists)


@kernel
def input_gradient(
    dy: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    kept: tl.tensor,  # None, with `slots`, if nothing was kept
    slots: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,  # [3, channels], or None with frozen statistics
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
    per_channel, factor, poison = read_channels(table, slots, channel, channels)
    inputs = dy, y, channel, outer, channels, inner, capacity
    scale = row_of(table, INVSTD, channel, channels) * row_of(table, WEIGHT, channel, channels)
    scale = spread(scale + poison, TILE)
    if sums is not None:
        count = tl.maximum(row_of(table, TOTAL, channel, channels), 1)
        mean_dz = spread(row_of(sums, 0, channel, channels) / count, TILE)
        pull = spread(row_of(sums, 1, channel, channels) / count * factor, TILE)
    for EDGE in tl.static_range(2 if TILE.edge_rows else 1):
        tile, stop, step = share(part, outer, inner, parts, bulk_parts, TILE, EDGE)
        while tile < stop:
            mirrored = stop - 1 - tile
            place, loaded = fetch(mirrored, inputs, residual, kept, per_channel[0], TILE, EDGE)
            if after_loads(place):
                offset, mask = place[0], place[1]
                dz, centred = recover(loaded, per_channel, slopes, TILE, ELU)
                if residual_gradient is not None:
                    store(residual_gradient, offset, mask, dz + spread(poison, TILE), TILE, EDGE)
                if sums is not None:
                    dz = dz - mean_dz - centred * pull
                store(dx, offset, mask, scale * dz, TILE, EDGE)
            tile += step
