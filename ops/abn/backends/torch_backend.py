"""The layer in plain PyTorch, for any device. It works in chunks, so temporaries stay small."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.backends.interface import Norm, Partial, Table, statistics_dtype
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import Kept, KeptBudget

# A CPU wants chunks that stay in its cache; an accelerator wants few launches.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 19, 1 << 23

Chunk = tuple[slice, slice, slice]  # of outer × channels × inner; it always has every channel
_PER_CHANNEL = (0, 2)


def _chunks(x: Tensor, geometry: Geometry) -> Iterator[Chunk]:
    values = max((CPU_CHUNK if x.is_cpu else ACCELERATOR_CHUNK) // geometry.channels, 1)
    rows = max(values // geometry.inner, 1)
    for row in range(0, geometry.outer, rows):
        for column in range(0, geometry.inner, values):
            yield slice(row, row + rows), slice(None), slice(column, column + values)


def _read(tensor: Tensor, geometry: Geometry, chunk: Chunk) -> Tensor:
    """In the statistics dtype. It may be a view of `tensor`, so it is never written to."""
    return geometry.view(tensor)[chunk].to(statistics_dtype(tensor.dtype))


def statistics(
    x: Tensor, residual: Tensor | None, geometry: Geometry, activation: Activation
) -> Tensor:
    chunks = list(_chunks(x, geometry))
    shape = (len(chunks), Partial.ROWS, geometry.channels)
    partials = x.new_zeros(shape, dtype=statistics_dtype(x.dtype))
    for part, chunk in zip(partials, chunks, strict=True):
        values = _read(x, geometry, chunk)
        pivot = values[:1, :, :1]  # sums of differences stay exact under a large mean
        centred = values - pivot
        offset = centred.mean(_PER_CHANNEL, keepdim=True)
        part[Partial.COUNT] = values.shape[0] * values.shape[2]
        part[Partial.MEAN] = (pivot + offset).flatten()
        part[Partial.M2] = centred.sub_(offset).square_().sum(_PER_CHANNEL)
        if activation.elu:
            part[Partial.LOW] = values.amin(_PER_CHANNEL)
            part[Partial.HIGH] = values.amax(_PER_CHANNEL)
        if residual is not None:
            shortcut = _read(residual, geometry, chunk)
            part[Partial.RESIDUAL_SQUARES] = torch.square(shortcut, out=centred).sum(_PER_CHANNEL)
            if activation.elu:
                part[Partial.RESIDUAL_LOW] = shortcut.amin(_PER_CHANNEL)
    return partials


def merge(partials: Tensor) -> Tensor:
    """[parts, ROWS, C] to [ROWS, C]. Parts with a count of 0 must have a finite mean."""
    counts, means, m2, squares, low, high, residual_low = partials[:, : Partial.ROWS].unbind(1)
    count = counts.sum(0)
    pivot = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = pivot + (counts * (means - pivot)).sum(0) / count.clamp(min=1)
    empty = counts == 0
    return torch.stack(
        [
            count,
            mean,
            (m2 + counts * (means - mean).square()).sum(0),
            squares.sum(0),
            low.masked_fill(empty, torch.inf).amin(0),
            high.masked_fill(empty, -torch.inf).amax(0),
            residual_low.masked_fill(empty, torch.inf).amin(0),
        ]
    )


def _clear_residue(total: Tensor, floor: float) -> Tensor:
    """Gives the channels that hold only residue the moments of zeros, and says which they are."""
    mean_square = total[Partial.M2] / total[Partial.COUNT] + total[Partial.MEAN].square()
    residue = mean_square < floor**2
    total[Partial.MEAN : Partial.M2 + 1].masked_fill_(residue, 0)
    return residue


def _update_running_statistics(norm: Norm, total: Tensor) -> None:
    if norm.running_mean is None or norm.running_var is None or norm.batches is None:
        return
    norm.batches.add_(1)
    count = total[Partial.COUNT]
    has_data = (count > 0).to(count.dtype)  # a batch that is empty on every rank changes nothing
    momentum = has_data / norm.batches if norm.momentum is None else has_data * norm.momentum
    norm.running_mean.lerp_(total[Partial.MEAN], momentum)
    norm.running_var.lerp_(total[Partial.M2] / (count - 1).clamp(min=1), momentum)


def _risk(total: Tensor, table: Tensor, activation: Activation) -> Tensor:
    """The rounding error of y, as a fraction of the most that recovering x̂ can tolerate."""
    count, batch_mean, m2, squares, low, high, residual_low = total
    mean, bias = table[Table.MEAN], table[Table.BIAS]
    scale = table[Table.WEIGHT] * table[Table.INVSTD]
    signal = scale.abs() * (m2 / count + (batch_mean - mean).square()).sqrt()  # rms(γ·x̂)
    noise = (bias.square() + squares / count).sqrt().clamp(min=activation.floor)
    risk: Tensor = noise / (signal * activation.reach)
    if activation.elu:
        lowest = torch.minimum(scale * (low - mean), scale * (high - mean)) + bias + residual_low
        # Even where x̂ is 0: y may have saturated, and then the slope has to come from z.
        return risk.maximum((-lowest).exp() / (signal.clamp(max=1) * activation.elu_reach))
    return risk.masked_fill_(table[Table.GAIN] == 0, 0)


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    total = None if partials is None else merge(partials)
    residue = None if total is None else _clear_residue(total, activation.residue_floor)
    if norm.batch_statistics:
        assert total is not None
        mean, variance = total[Partial.MEAN], total[Partial.M2] / total[Partial.COUNT].clamp(min=1)
        _update_running_statistics(norm, total)
    else:
        assert norm.running_mean is not None and norm.running_var is not None
        mean, variance = norm.running_mean, norm.running_var
    table = mean.new_zeros((Table.ROWS, len(mean)))
    table[Table.MEAN] = mean
    table[Table.GAIN] = table[Table.INVSTD] = (variance + norm.eps).rsqrt()
    table[Table.WEIGHT] = 1 if norm.weight is None else norm.weight
    table[Table.BIAS] = 0 if norm.bias is None else norm.bias
    if total is not None and residue is not None:
        table[Table.GAIN].masked_fill_(residue & (mean == 0), 0)
        table[Table.RISK] = _risk(total, table, activation)
        table[Table.COUNT] = total[Partial.COUNT]
    return table


def _keep(x: Tensor, table: Tensor, geometry: Geometry, budget: KeptBudget) -> Kept | None:
    at_risk = table[Table.RISK] >= 1
    channels = at_risk.nonzero().flatten()  # waits for an accelerator
    budget.capacity = len(channels)
    if not budget.capacity:
        return None
    slots = torch.where(at_risk, at_risk.cumsum(0) - 1, -1).int()
    return Kept(geometry.view(x).index_select(1, channels).contiguous(), slots)


def apply(
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    budget: KeptBudget | None,
) -> Kept | None:
    kept = None if budget is None else _keep(x, table, geometry, budget)
    mean, gain, weight, bias = table[: Table.INVSTD, :, None]
    scale = weight * gain
    for chunk in _chunks(x, geometry):
        target = geometry.view(y)[chunk]
        direct = target.dtype == table.dtype
        z = torch.sub(_read(x, geometry, chunk), mean, out=target if direct else None)
        z.mul_(scale).add_(bias)
        if residual is not None:
            z.add_(geometry.view(residual)[chunk])
        if activation.elu:
            F.elu(z, activation.stored_slope, inplace=True)
        elif activation.stored_slope == 0:
            z.relu_()
        elif not activation.is_identity:
            F.leaky_relu(z, activation.stored_slope, inplace=True)
        if not direct:
            target.copy_(z)
    return kept


def _through_activation(dy: Tensor, signed: Tensor, activation: Activation) -> Tensor:
    """dz for a piecewise linear activation, from any tensor that has z's sign."""
    dz: Tensor = dy
    if activation.gradient_slope == 0:
        dz = torch.ops.aten.threshold_backward(dy, signed, 0)
    elif not activation.is_identity:
        dz = torch.ops.aten.leaky_relu_backward(dy, signed, activation.gradient_slope, False)
    return dz


def _recover(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    kept: Kept | None,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
    """Each chunk's dz, which may be a view of dy, and its x̂, which the caller may overwrite."""
    gain, weight, bias = table[Table.GAIN : Table.INVSTD, :, None]
    inverse_weight = weight.reciprocal().masked_fill_(gain == 0, 0)
    if kept is not None:
        channels = (kept.slots >= 0).nonzero().flatten()
        kept_mean, kept_gain, kept_weight, kept_bias = table[: Table.INVSTD, channels, None]
    for chunk in _chunks(y, geometry):
        gradient, output = _read(dy, geometry, chunk), _read(y, geometry, chunk)
        if activation.elu:
            dz = gradient * torch.where(output > 0, 1, output + activation.stored_slope)
            z = torch.where(output > 0, output, (output * activation.inverse_slope).log1p_())
        else:
            dz = _through_activation(gradient, output, activation)
            z = F.leaky_relu(output, activation.inverse_slope)
        if residual is not None:
            z.sub_(geometry.view(residual)[chunk])
        normalised = z.sub_(bias).mul_(inverse_weight)
        if kept is not None:
            exact = (kept.values[chunk] - kept_mean).mul_(kept_gain)
            normalised.index_copy_(1, channels, exact)
            z = torch.addcmul(kept_bias, exact, kept_weight)
            if residual is not None:
                z.add_(geometry.view(residual)[chunk].index_select(1, channels))
            gradient = gradient.index_select(1, channels)
            if activation.elu:
                slope = torch.where(z > 0, 1, z.exp() * activation.stored_slope)
                dz.index_copy_(1, channels, gradient * slope)
            elif not activation.is_identity:
                dz.index_copy_(1, channels, _through_activation(gradient, z, activation))
        yield chunk, dz, normalised


def gradient_sums(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    kept: Kept | None,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    centre: bool,
) -> Tensor:
    parts = []
    for _, dz, normalised in _recover(dy, y, residual, kept, table, geometry, activation):
        total = normalised.sum(_PER_CHANNEL)
        dot = normalised.mul_(dz).sum(_PER_CHANNEL)
        parts.append(torch.stack([dz.sum(_PER_CHANNEL), dot, total]))
    sums = torch.stack(parts).sum(0)
    if centre:
        sums[1] -= sums[0] * sums[2] / table[Table.COUNT]
    return sums


def input_gradient(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    kept: Kept | None,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    sums: Tensor | None,
    dx: Tensor,
    dz: Tensor | None,
) -> None:
    scale = (table[Table.WEIGHT] * table[Table.INVSTD])[:, None]
    if sums is not None:
        shift, slope = (-sums[:2] / table[Table.COUNT])[:, :, None]
    for chunk, part, normalised in _recover(dy, y, residual, kept, table, geometry, activation):
        if dz is not None:
            geometry.view(dz)[chunk] = part
        if sums is not None:
            part = normalised.mul_(slope).add_(shift).add_(part)
        torch.mul(part, scale, out=geometry.view(dx)[chunk])
