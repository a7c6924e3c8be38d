"""The layer in plain PyTorch, for any device. It works in chunks, so temporaries stay small."""

from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends.interface import Backward, Forward, Norm, Partial, Table
from leanseg.ops.abn.layout import Geometry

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
    """Reads a chunk in the statistics dtype. Never write to it: it may be a view of `tensor`."""
    return geometry.view(tensor)[chunk].to(statistics_dtype(tensor.dtype))


def statistics(x: Tensor, geometry: Geometry, activation: Activation) -> Tensor:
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
    return partials


def merge(partials: Tensor) -> Tensor:
    """Merges partial statistics into [ROWS, C]. A part with a count of 0 needs a finite mean."""
    counts, means, m2, low, high = partials[:, : Partial.ROWS].unbind(1)
    count = counts.sum(0)
    pivot = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = pivot + (counts * (means - pivot)).sum(0) / count.clamp(min=1)
    empty = counts == 0
    return torch.stack(
        [
            count,
            mean,
            (m2 + counts * (means - mean).square()).sum(0),
            low.masked_fill(empty, torch.inf).amin(0),
            high.masked_fill(empty, -torch.inf).amax(0),
        ]
    )


def _update_running_statistics(norm: Norm, total: Tensor) -> None:
    if norm.running_mean is None or norm.running_var is None:
        return
    count = total[Partial.COUNT]
    momentum = (count > 0).to(count.dtype)  # a batch that is empty on every rank changes nothing
    if norm.batches is not None:
        norm.batches.add_(1)
    if norm.momentum is not None:
        momentum *= norm.momentum
    elif norm.batches is not None:
        momentum /= norm.batches
    norm.running_mean.lerp_(total[Partial.MEAN], momentum)
    norm.running_var.lerp_(total[Partial.M2] / (count - 1).clamp(min=1), momentum)


def _risk(total: Tensor, table: Tensor, activation: Activation) -> Tensor:
    """The rounding error of y, as a fraction of the most that recovering x̂ can tolerate."""
    count, batch_mean, m2, low, high = total
    mean, bias = table[Table.MEAN], table[Table.BIAS]
    scale = table[Table.WEIGHT] * table[Table.INVSTD]
    signal = scale.abs() * (m2 / count + (batch_mean - mean).square()).sqrt()  # rms(γ·x̂)
    risk: Tensor = bias.abs().clamp(min=activation.floor) / (signal * activation.reach)
    if activation.elu:
        lowest = torch.minimum(scale * (low - mean), scale * (high - mean)) + bias
        risk = risk.maximum((-lowest).exp() / (signal.clamp(max=1) * activation.elu_reach))
    return risk


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    total = None if partials is None else merge(partials)
    if norm.batch_statistics:
        assert total is not None
        mean, variance = total[Partial.MEAN], total[Partial.M2] / total[Partial.COUNT].clamp(min=1)
        _update_running_statistics(norm, total)
    else:
        assert norm.running_mean is not None and norm.running_var is not None
        mean, variance = norm.running_mean, norm.running_var
    table = mean.new_zeros((Table.ROWS, len(mean)))
    table[Table.MEAN] = mean
    table[Table.INVSTD] = (variance + norm.eps).rsqrt()
    table[Table.WEIGHT] = 1 if norm.weight is None else norm.weight
    table[Table.BIAS] = 0 if norm.bias is None else norm.bias
    if total is not None:
        table[Table.COUNT] = total[Partial.COUNT]
        if activation.inverse_slope:
            table[Table.RISK] = _risk(total, table, activation)
    return table


def apply(call: Forward, y: Tensor) -> None:
    x, residual, table, geometry, activation = call
    mean, invstd, weight, bias = table[: Table.RISK, :, None]
    scale = weight * invstd
    for chunk in _chunks(x, geometry):
        target = geometry.view(y)[chunk]
        direct = target.dtype == table.dtype
        z = torch.sub(_read(x, geometry, chunk), mean, out=target if direct else None)
        z.mul_(scale).add_(bias)
        if residual is not None:
            z.add_(geometry.view(residual)[chunk])
        if activation.elu:
            F.elu(z, activation.slope, inplace=True)
        elif activation.slope == 0:
            z.relu_()
        elif not activation.is_identity:
            F.leaky_relu(z, activation.slope, inplace=True)
        if not direct:
            target.copy_(z)


def _through_activation(dy: Tensor, signed: Tensor, is_y: bool, activation: Activation) -> Tensor:
    """Takes dy back through the activation. `signed` is y if `is_y`, and otherwise z."""
    aten, slope = torch.ops.aten, activation.slope
    if activation.elu:
        return cast(Tensor, aten.elu_backward(dy, slope, 1, 1, is_y, signed))
    if slope == 0:
        return cast(Tensor, aten.threshold_backward(dy, signed, 0))
    return cast(Tensor, aten.leaky_relu_backward(dy, signed, slope, False))


def _invert(y: Tensor, activation: Activation) -> Tensor:
    if activation.elu:
        return torch.where(y > 0, y, (y * activation.inverse_slope).log1p_())
    return F.leaky_relu(y, activation.inverse_slope)


def _recover(call: Backward) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
    """Yields each chunk's dz, which may be a view of dy, and its x̂, which may be overwritten."""
    dy, x, y, table, geometry, activation = call
    mean, invstd, weight, bias = table[: Table.RISK, :, None]
    scale = weight * invstd
    factor = weight.reciprocal() if x is None else invstd
    for chunk in _chunks(dy, geometry):
        output = None if y is None else _read(y, geometry, chunk)
        if x is not None:
            centred = _read(x, geometry, chunk) - mean
        else:
            assert output is not None
            centred = _invert(output, activation).sub_(bias)
        dz = _read(dy, geometry, chunk)
        if not activation.is_identity:
            signed = (centred * scale).add_(bias) if output is None else output
            dz = _through_activation(dz, signed, output is not None, activation)
        yield chunk, dz, centred.mul_(factor)


def gradient_sums(call: Backward, centre: bool) -> Tensor:
    parts = []
    for _, dz, normalised in _recover(call):
        total = normalised.sum(_PER_CHANNEL)
        dot = normalised.mul_(dz).sum(_PER_CHANNEL)
        parts.append(torch.stack([dz.sum(_PER_CHANNEL), dot, total]))
    sums = torch.stack(parts).sum(0)
    if centre:
        sums[1] -= sums[0] * sums[2] / call.table[Table.COUNT]
    return sums


def input_gradient(call: Backward, sums: Tensor | None, dx: Tensor, dz: Tensor | None) -> None:
    table, geometry = call.table, call.geometry
    scale = (table[Table.WEIGHT] * table[Table.INVSTD])[:, None]
    if sums is not None:
        shift, slope = (-sums[:2] / table[Table.COUNT])[:, :, None]
    for chunk, part, normalised in _recover(call):
        if dz is not None:
            geometry.view(dz)[chunk] = part
        if sums is not None:
            part = normalised.mul_(slope).add_(shift).add_(part)
        torch.mul(part, scale, out=geometry.view(dx)[chunk])
