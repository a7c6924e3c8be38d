"""The per-channel Triton code: merging partial sums, the channel table, and the kept slots."""

from typing import Any

import triton.language as tl

from leanseg.ops.kernels.triton_jit import inline, kernel

# Rows of `Partial` and of `Table` in abn/backends/interface.py. Kernels read only constexprs.
COUNT, PART_MEAN, M2, RESIDUAL_SQUARES, LOW, HIGH, RESIDUAL_LOW, PART_ROWS = map(
    tl.constexpr, range(8)
)
MEAN, GAIN, WEIGHT, BIAS, INVSTD, RISK, TOTAL = map(tl.constexpr, range(7))

# `statistics` adds a row of its own: what rounding took off the part's mean.
MEAN_REST, OWN_ROWS = tl.constexpr(7), tl.constexpr(8)

NO_SLOT = tl.constexpr(-1)
OVERFLOWED = tl.constexpr(-2)  # the channel had to be kept, and there was no room
URGENT = tl.constexpr(1.5)  # from this risk on, a recovered x̂ would be out of tolerance
# Entries of the report to the host: channels near risk, and the same at the latest overflow.
DEMAND, OVERFLOW_DEMAND = tl.constexpr(0), tl.constexpr(1)
CHUNK = tl.constexpr(512)  # risks read at once
INF = tl.constexpr(float("inf"))


@inline
def row_of(table: tl.tensor, row: tl.constexpr, channel: tl.tensor, channels: tl.tensor) -> Any:
    return tl.load(table + row * channels + channel, channel < channels, other=0.0)


@inline
def report_demand(
    table: tl.tensor,
    last_risk: tl.tensor,
    report: tl.tensor,  # in the host's memory
    channels: tl.tensor,
    capacity: tl.tensor,
    watch: tl.tensor,
) -> None:
    """Counts the channels that are near risk, or would be urgent in two steps at their pace."""
    watched = tl.full((CHUNK,), 0, tl.int32)
    urgent = watched
    start = 0
    while start < channels:
        channel = start + tl.arange(0, CHUNK)
        signed = row_of(table, RISK, channel, channels)
        risk = tl.abs(signed)  # a flat channel keeps its room for the next batch
        # The pace is capped: a β that starts at 0 multiplies its tiny risk by any factor.
        pace = tl.minimum(risk / row_of(last_risk, 0, channel, channels), 4)
        tl.debug_barrier()
        tl.store(last_risk + channel, risk, channel < channels)
        watched += ((risk >= watch) | (risk * pace * pace >= URGENT)).to(tl.int32)
        urgent += (signed >= URGENT).to(tl.int32)
        start += CHUNK
    demand = tl.sum(watched, 0)
    tl.store(report + DEMAND, demand)
    tl.store(report + OVERFLOW_DEMAND, demand, tl.sum(urgent, 0) > capacity)


@inline
def assign_slots(
    table: tl.tensor, first: tl.tensor, channel: tl.tensor, channels: tl.tensor, capacity: tl.tensor
) -> Any:
    """Slots for a block of channels: the urgent ones in order, then the others at risk.

    Each program that needs them counts the whole row of risks for itself, so all agree without
    a launch in between.
    """
    risk = row_of(table, RISK, channel, channels)
    urgent = (risk >= URGENT).to(tl.int32)
    mild = (risk >= 1).to(tl.int32) - urgent
    slot = tl.full(channel.shape, NO_SLOT, tl.int32)
    if tl.max(urgent + mild, 0) > 0:
        ahead_of_urgent = tl.full((CHUNK,), 0, tl.int32)
        ahead_of_mild = ahead_of_urgent
        start = 0
        while start < channels:
            other = start + tl.arange(0, CHUNK)
            risks = row_of(table, RISK, other, channels)
            ahead_of_urgent += ((risks >= URGENT) & (other < first)).to(tl.int32)
            ahead_of_mild += ((risks >= URGENT) | ((risks >= 1) & (other < first))).to(tl.int32)
            start += CHUNK
        urgent_rank = tl.sum(ahead_of_urgent, 0) + tl.cumsum(urgent, 0) - 1
        mild_rank = tl.sum(ahead_of_mild, 0) + tl.cumsum(mild, 0) - 1
        slot = tl.where((mild > 0) & (mild_rank < capacity), mild_rank, slot)
        slot = tl.where(urgent > 0, tl.where(urgent_rank < capacity, urgent_rank, OVERFLOWED), slot)
    return slot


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
    """The rows of `Partial` over all parts. The second pass is about the first one's mean."""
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
    sums, squares, residual_squares = zeros, zeros, zeros
    low, high, residual_low = zeros + INF, zeros - INF, zeros + INF
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)[:, None]
        at = partials + part.to(tl.int64) * rows * channels + channel[None, :]
        mask = (part < parts) & (channel[None, :] < channels)
        n = tl.load(at + COUNT * channels, mask, other=0.0)
        away = tl.load(at + PART_MEAN * channels, mask, other=0.0) - pivot[None, :]
        away += tl.load(at + MEAN_REST * channels, mask & (rows > PART_ROWS), other=0.0)
        own = tl.load(at + M2 * channels, mask, other=0.0)
        r = tl.load(at + RESIDUAL_SQUARES * channels, mask, other=0.0)
        sums += tl.where(n > 0, n * away, 0)
        squares += tl.where(n > 0, own + n * away * away, 0)
        residual_squares += tl.where(n > 0, r, 0)
        if ELU:
            mask &= n > 0
            low = tl.minimum(low, tl.load(at + LOW * channels, mask, other=INF))
            high = tl.maximum(high, tl.load(at + HIGH * channels, mask, other=-INF))
            least = tl.load(at + RESIDUAL_LOW * channels, mask, other=INF)
            residual_low = tl.minimum(residual_low, least)
        start += PARTS
    shift = tl.sum(sums, 0) / tl.maximum(count, 1)
    m2 = tl.sum(squares, 0) - shift * shift * count
    extremes = tl.min(low, 0), tl.max(high, 0), tl.min(residual_low, 0)
    return count, pivot + shift, tl.where(m2 < 0, 0, m2), tl.sum(residual_squares, 0), extremes


@inline
def clear_residue(merged: tl.tuple, floor: tl.tensor) -> Any:
    """Gives the channels that hold only residue the moments of zeros, which makes them flat."""
    count, mean, m2, residual_squares, extremes = merged
    residue = m2 + count * mean * mean < count * floor * floor
    return count, tl.where(residue, 0, mean), tl.where(residue, 0, m2), residual_squares, extremes


@inline
def risk_at(
    signal: tl.tensor, noise: tl.tensor, lowest: tl.tensor, limits: tl.tuple, ELU: tl.constexpr
) -> Any:
    """The rounding error of y, as a fraction of what a γ·x̂ of size `signal` can tolerate."""
    risk = noise / (signal * limits[0])
    if ELU:
        risk = tl.maximum(risk, tl.exp(-lowest) / (tl.minimum(signal, 1) * limits[1]))
    return risk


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
    """A channel's risk, and whether it is flat: x̂ is 0 throughout, with nothing to recover.

    A batch can lose its variance in one step, so that alone must never overflow the buffer. A flat
    channel's risk is minus the usual one, which a batch with variance would have. Where x̂ is
    merely small, y gives it back with no larger an error than usual: at most a mild risk.
    """
    count, batch_mean, m2, residual_squares, extremes = merged
    low, high, residual_low = extremes
    scale = gamma * invstd
    spread = tl.sqrt(m2 / count + (batch_mean - mean) * (batch_mean - mean))
    noise = tl.maximum(tl.sqrt(bias * bias + residual_squares / count), limits[2])
    lowest = tl.minimum(scale * (low - mean), scale * (high - mean)) + bias + residual_low
    signal = tl.abs(scale) * spread
    risk = risk_at(signal, noise, lowest, limits, ELU)
    usual = risk_at(tl.maximum(signal, tl.abs(gamma)), noise, lowest, limits, ELU)
    risk = tl.where((risk >= URGENT) & (usual < URGENT), 1, risk)
    # A sixteenth of the mean's last bit: only the rounding of the sums is that small.
    flat = spread <= tl.abs(mean) * (2.0**-57 if mean.dtype == tl.float64 else 2.0**-28)
    if_flat = -tl.maximum(usual, 1e-30)
    if ELU:  # its slope comes from x too, where y has saturated
        if_flat = tl.where(usual >= 1, usual, if_flat)
    return tl.where(limits[0] == 0, INF, tl.where(flat, if_flat, risk)), flat


@kernel
def channel_table(
    partials: tl.tensor,  # any of the first six may be None
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,  # None: the running statistics stay as they are
    table: tl.tensor,
    momentum: tl.float64,  # negative: 1 / batches, and the grid must be a single program
    eps: tl.float64,
    parts: tl.int32,
    rows: tl.int32,  # of a part
    channels: tl.int32,
    reach: tl.float64,
    elu_reach: tl.float64,
    floor: tl.float64,
    residue_floor: tl.float64,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH_STATISTICS: tl.constexpr,
    ELU: tl.constexpr,
) -> None:
    REAL: tl.constexpr = table.dtype.element_ty
    limits = tl.full((), reach, REAL), tl.full((), elu_reach, REAL), tl.full((), floor, REAL)
    if batches is not None:
        counts_batches = tl.program_id(0) == 0  # no other program may read what this one writes
        seen = tl.load(batches, counts_batches, other=0) + 1
        share = tl.full((), momentum, REAL)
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
            merged = clear_residue(merged, tl.full((), residue_floor, REAL))
            count, mean, m2 = merged[0], merged[1], merged[2]
            variance = m2 / tl.maximum(count, 1)
        if not BATCH_STATISTICS:
            mean = row_of(running_mean, 0, channel, channels)
            variance = row_of(running_var, 0, channel, channels)
        elif batches is not None:
            old_mean = row_of(running_mean, 0, channel, channels)
            old_var = row_of(running_var, 0, channel, channels)
            unbiased = m2 / tl.maximum(count - 1, 1)
            updates = exists & (count > 0)  # a batch that is empty on every rank changes nothing
            tl.debug_barrier()  # a block this small is loaded by several warps
            tl.store(running_mean + channel, (1 - share) * old_mean + share * mean, updates)
            tl.store(running_var + channel, (1 - share) * old_var + share * unbiased, updates)
        # In float64 throughout, so that a GPU's fast square root and division leave no trace.
        invstd = (1 / tl.sqrt(variance.to(tl.float64) + tl.full((), eps, tl.float64))).to(REAL)
        gain = invstd
        if partials is not None:
            risk, flat = risk_of(merged, mean, invstd, gamma, beta, limits, ELU)
            gain = tl.where(flat, 0, invstd)
        tl.store(table + MEAN * channels + channel, mean, exists)
        tl.store(table + GAIN * channels + channel, gain, exists)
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
