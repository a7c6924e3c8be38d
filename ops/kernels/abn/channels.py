"""The per-channel Triton code: merging partial sums, and the channel table."""

from typing import Any

import triton.language as tl

from leanseg.ops.runtime.triton_launch import inline, kernel

# Rows of `Partial` and of `Table` in abn/backends/interface.py. Kernels read only constexprs.
COUNT, PART_MEAN, M2, LOW, HIGH, PART_ROWS = map(tl.constexpr, range(6))
MEAN, INVSTD, WEIGHT, BIAS, RISK, TOTAL = map(tl.constexpr, range(6))

# `statistics` adds a row of its own: what rounding took off the part's mean.
MEAN_REST, OWN_ROWS = tl.constexpr(5), tl.constexpr(6)

INF = tl.constexpr(float("inf"))


@inline
def row_of(table: tl.tensor, row: tl.constexpr, channel: tl.tensor, channels: tl.tensor) -> Any:
    return tl.load(table + row * channels + channel, channel < channels, other=0.0)


@inline
def merge_statistics(
    partials: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    PARTS: tl.constexpr,
    ELU: tl.constexpr,
) -> Any:
    """Merges the parts' statistics. The second pass sums about the first one's mean."""
    zeros = tl.full((PARTS, channel.shape[0]), 0, partials.dtype.element_ty)
    counts, sums = zeros, zeros
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)[:, None]
        at = partials + part.to(tl.int64) * rows * channels + channel[None, :]
        mask = (part < parts) & (channel[None, :] < channels)
        n = tl.load(at + COUNT * channels, mask, other=0.0)
        counts += n
        sums += tl.where(n > 0, n * tl.load(at + PART_MEAN * channels, mask, other=0.0), 0)
        start += PARTS
    count = tl.sum(counts, 0)
    pivot = tl.sum(sums, 0) / tl.maximum(count, 1)
    sums, squares = zeros, zeros
    low, high = zeros + INF, zeros - INF
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)[:, None]
        at = partials + part.to(tl.int64) * rows * channels + channel[None, :]
        mask = (part < parts) & (channel[None, :] < channels)
        n = tl.load(at + COUNT * channels, mask, other=0.0)
        away = tl.load(at + PART_MEAN * channels, mask, other=0.0) - pivot[None, :]
        away += tl.load(at + MEAN_REST * channels, mask & (rows > PART_ROWS), other=0.0)
        own = tl.load(at + M2 * channels, mask, other=0.0)
        sums += tl.where(n > 0, n * away, 0)
        squares += tl.where(n > 0, own + n * away * away, 0)
        if ELU:
            mask &= n > 0
            low = tl.minimum(low, tl.load(at + LOW * channels, mask, other=INF))
            high = tl.maximum(high, tl.load(at + HIGH * channels, mask, other=-INF))
        start += PARTS
    shift = tl.sum(sums, 0) / tl.maximum(count, 1)
    m2 = tl.sum(squares, 0) - shift * shift * count
    return count, pivot + shift, tl.where(m2 < 0, 0, m2), tl.min(low, 0), tl.max(high, 0)


@inline
def risk_of(
    merged: tl.tuple,
    mean: tl.tensor,
    invstd: tl.tensor,
    gamma: tl.tensor,
    bias: tl.tensor,
    limits: tl.tuple,
    ELU: tl.constexpr,
) -> Any:
    """The rounding error of y, as a fraction of the most that recovering x̂ can tolerate."""
    count, batch_mean, m2, low, high = merged
    reach, elu_reach, floor = limits
    scale = gamma * invstd
    signal = tl.abs(scale) * tl.sqrt(m2 / count + (batch_mean - mean) * (batch_mean - mean))
    risk = tl.maximum(tl.abs(bias), floor) / (signal * reach)
    if ELU:
        lowest = tl.minimum(scale * (low - mean), scale * (high - mean)) + bias
        risk = tl.maximum(risk, tl.exp(-lowest) / (tl.minimum(signal, 1) * elu_reach))
    return risk


@kernel
def channel_table(
    partials: tl.tensor,  # any of the first six may be None
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,  # updated, with batch statistics
    running_var: tl.tensor,
    batches: tl.tensor,
    table: tl.tensor,
    momentum: tl.float64,  # negative: 1 / batches, and the grid must be a single program
    eps: tl.float64,
    parts: tl.int32,
    rows: tl.int32,  # of a part
    channels: tl.int32,
    reach: tl.float64,
    elu_reach: tl.float64,
    floor: tl.float64,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH_STATISTICS: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    REAL: tl.constexpr = table.dtype.element_ty
    limits = tl.full((), reach, REAL), tl.full((), elu_reach, REAL), tl.full((), floor, REAL)
    share = tl.full((), momentum, REAL)
    if batches is not None:
        counts_batches = tl.program_id(0) == 0  # no other program may read what this one writes
        seen = tl.load(batches, counts_batches, other=0) + 1
        share = tl.where(share < 0, 1 / seen.to(REAL), share)
        tl.debug_barrier()  # every thread loads the counter, and one stores it
        tl.store(batches, seen, counts_batches)
    first = tl.program_id(0) * CHANNELS
    while first < channels:
        channel = first + tl.arange(0, CHANNELS)
        exists = channel < channels
        count = tl.full((CHANNELS,), 0, REAL)
        gamma, beta, risk = count + 1, count, count
        if weight is not None:
            gamma = row_of(weight, 0, channel, channels)
        if bias is not None:
            beta = row_of(bias, 0, channel, channels)
        if partials is not None:
            merged = merge_statistics(partials, parts, rows, channel, channels, PARTS, ELU)
            count, mean, m2 = merged[0], merged[1], merged[2]
            variance = m2 / tl.maximum(count, 1)
        if not BATCH_STATISTICS:
            mean = row_of(running_mean, 0, channel, channels)
            variance = row_of(running_var, 0, channel, channels)
        elif running_mean is not None:
            old_mean = row_of(running_mean, 0, channel, channels)
            old_var = row_of(running_var, 0, channel, channels)
            unbiased = m2 / tl.maximum(count - 1, 1)
            updates = exists & (count > 0)  # a batch that is empty on every rank changes nothing
            tl.debug_barrier()  # a block this small is loaded by several warps
            tl.store(running_mean + channel, (1 - share) * old_mean + share * mean, updates)
            tl.store(running_var + channel, (1 - share) * old_var + share * unbiased, updates)
        # In float64 throughout, so that a GPU's fast square root and division leave no trace.
        invstd = (1 / tl.sqrt(variance.to(tl.float64) + tl.full((), eps, tl.float64))).to(REAL)
        if partials is not None:
            risk = risk_of(merged, mean, invstd, gamma, beta, limits, ELU)
        tl.store(table + MEAN * channels + channel, mean, exists)
        tl.store(table + INVSTD * channels + channel, invstd, exists)
        tl.store(table + WEIGHT * channels + channel, gamma, exists)
        tl.store(table + BIAS * channels + channel, beta, exists)
        tl.store(table + RISK * channels + channel, risk, exists)
        tl.store(table + TOTAL * channels + channel, count, exists)
        first += tl.num_programs(0) * CHANNELS


@kernel
def merge_sums(
    partials: tl.tensor,  # [parts, 3, channels]
    table: tl.tensor,
    sums: tl.tensor,  # [3, channels]: Σ dz, Σ dz·x̂ and Σ x̂
    centre: tl.int32,  # 1: take x̂'s mean, which is only rounding error, out of Σ dz·x̂
    parts: tl.int32,
    channels: tl.int32,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    gradients = tl.full((PARTS, CHANNELS), 0, sums.dtype.element_ty)
    products, recovered = gradients, gradients
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)[:, None]
        at = partials + part.to(tl.int64) * 3 * channels + channel[None, :]
        mask = (part < parts) & exists[None, :]
        gradients += tl.load(at, mask, other=0.0)
        products += tl.load(at + channels, mask, other=0.0)
        recovered += tl.load(at + 2 * channels, mask, other=0.0)
        start += PARTS
    gradient, product, total = tl.sum(gradients, 0), tl.sum(products, 0), tl.sum(recovered, 0)
    drift = total / tl.maximum(row_of(table, TOTAL, channel, channels), 1)
    tl.store(sums + channel, gradient, exists)
    tl.store(sums + channels + channel, product - tl.where(centre > 0, gradient * drift, 0), exists)
    tl.store(sums + 2 * channels + channel, total, exists)
