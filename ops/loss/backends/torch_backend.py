"""The fused loss in plain PyTorch, a band of rows at a time. It runs on any device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.loss.backends.interface import LEAST_LOGIT, Call, working_dtype

CHUNK = 1 << 20  # upsampled logits in one band, or one row if that is more


class _Axis(NamedTuple):
    """Linear upsampling along one axis: each pixel's two logits, and the second one's weight."""

    low: Tensor
    high: Tensor
    weight: Tensor

    def upsample(self, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        low, high = x.index_select(dim, self.low), x.index_select(dim, self.high)
        low, high = low.to(dtype), high.to(dtype)
        if dim == 0:  # the first pass, which reads the logits themselves
            low, high = low.clamp_(min=LEAST_LOGIT), high.clamp_(min=LEAST_LOGIT)
        return low.lerp_(high, self._along(dim))

    def spread(self, gradient: Tensor, dim: int, into: Tensor) -> Tensor:
        """Add the transpose of `upsample` to `into`. Overwrites `gradient`."""
        high = gradient * self._along(dim)
        into.index_add_(dim, self.high, high)
        return into.index_add_(dim, self.low, gradient.sub_(high))

    def _along(self, dim: int) -> Tensor:
        return self.weight.view(-1, *[1] * (2 - dim))


def _axis(size: int, full: int, logits: Tensor) -> _Axis:
    position = ((2 * torch.arange(full, device=logits.device) + 1) * size - full).clamp_(min=0)
    low = position // (2 * full)
    weight = (position - low * (2 * full)).to(working_dtype(logits)) / (2 * full)
    return _Axis(low, (low + 1).clamp_(max=size - 1), weight)


class _Band(NamedTuple):
    image: int
    rows: slice
    down: _Axis
    across: _Axis

    def upsample(self, logits: Tensor) -> Tensor:
        """Upsamples the band's logits to rows × W × C."""
        dtype = working_dtype(logits)
        tall = self.down.upsample(logits[self.image].permute(1, 2, 0), 0, dtype)
        return self.across.upsample(tall, 1, dtype)

    def spread(self, dz: Tensor, gradient: Tensor) -> None:
        _, classes, _, width = gradient.shape
        tall = self.across.spread(dz, 1, dz.new_zeros(len(dz), width, classes))
        self.down.spread(tall, 0, gradient[self.image].permute(1, 2, 0))

    def labels(self, target: Tensor, ignore: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Labels safe to index with, which of them count (rows × W × 1), and how many are bad."""
        labels = target[self.image, self.rows, :, None].long()
        wanted = labels != ignore
        counted = wanted & (labels >= 0) & (labels < classes)
        return labels * counted, counted, (wanted & ~counted).sum()


def _bands(logits: Tensor, target: Tensor, extra: int = 0) -> Iterator[_Band]:
    """Yields bands of rows. `extra` counts as more classes, as room for values held by pixel."""
    batch, classes, height, width = logits.shape
    _, full_height, full_width = target.shape
    down, across = _axis(height, full_height, logits), _axis(width, full_width, logits)
    step = max(1, CHUNK // ((classes + extra) * max(width, full_width)))
    for image in range(batch):
        for top in range(0, full_height, step):
            rows = slice(top, top + step)
            yield _Band(image, rows, _Axis(*(table[rows] for table in down)), across)


def _cross_entropy(call: Call, weights: Tensor) -> Tensor:
    _, logits, target, ignore, _, gradient, _ = call
    hard, soft, weight = weights.T
    sums = []
    for band in _bands(logits, target):
        labels, counted, bad = band.labels(target, ignore, len(hard))
        log_p = band.upsample(logits).log_softmax(2)
        own = hard[labels]
        losses = -own * log_p.gather(2, labels) - (log_p * soft).sum(2, keepdim=True)
        total = losses.where(counted, 0).sum()
        sums.append(torch.stack([total, (weight[labels] * counted).sum(), bad.to(total.dtype)]))
        if gradient is not None:
            dz = log_p.exp_().mul_(own + soft.sum()).sub_(soft).scatter_add_(2, labels, -own)
            band.spread(dz.masked_fill_(~counted, 0), gradient)
    return torch.stack(sums).sum(0)


def _focal(call: Call, weights: Tensor) -> Tensor:
    _, logits, target, ignore, _, gradient, focus = call
    hard, soft, weight = weights.T
    # Of a logarithm. Smaller factors would end as subnormals, which slow a CPU's backward pass.
    least = -350 if weights.dtype == torch.float64 else -40
    soft_sum, sums = soft.sum(), []
    for band in _bands(logits, target, extra=4):
        labels, counted, bad = band.labels(target, ignore, len(hard))
        z = band.upsample(logits)
        z.sub_(z.scatter(2, labels, -torch.inf).amax(2, keepdim=True))
        at_label, shared = z.gather(2, labels), (z * soft).sum(2, keepdim=True)
        powers = z.scatter_(2, labels, -torch.inf).exp_()
        rest = powers.sum(2, keepdim=True)
        odds = rest.log() - at_label
        log_p, log_q = F.logsigmoid(-odds), F.logsigmoid(odds)
        kept = counted & ~(odds <= focus.least_odds)
        factor = F.threshold(focus.exponent * log_q, least, -torch.inf).exp_().mul_(kept)
        fading = factor * ((focus.exponent + 1) * log_q > least)  # for terms that fall as q
        own = hard[labels]
        losses = factor * (soft_sum * (rest.log() - log_q) - shared) - fading * own * log_p
        total, labelled = losses.where(counted, 0).sum(), weight[labels] * counted
        sums.append(
            torch.stack([total, labelled.sum(), bad.to(total.dtype), (labelled * kept).sum()])
        )
        if gradient is not None:
            push = fading * log_q.exp_() * (own + soft_sum) + focus.exponent * log_p.exp_() * losses
            dz = powers.mul_(push / rest).scatter_(2, labels, factor * soft_sum - push)
            band.spread(dz.addcmul_(factor, soft, value=-1).masked_fill_(~counted, 0), gradient)
    return torch.stack(sums).sum(0)


def _dice_sums(logits: Tensor, target: Tensor, ignore: int) -> Tensor:
    classes = torch.arange(logits.shape[1], device=logits.device)
    sums, bad_labels = [], []
    for band in _bands(logits, target):
        labels, counted, bad = band.labels(target, ignore, len(classes))
        p = band.upsample(logits).softmax(2).masked_fill_(~counted, 0)
        own = ((labels == classes) & counted).to(p.dtype)
        sums.append(torch.stack([(p * own).sum((0, 1)), p.sum((0, 1)), own.sum((0, 1))], 1))
        bad_labels.append(bad)
    return torch.cat([torch.stack(sums).sum(0).flatten(), torch.stack(bad_labels).sum()[None]])


def _dice_gradient(
    logits: Tensor, target: Tensor, ignore: int, slopes: Tensor, gradient: Tensor
) -> None:
    by_overlap, by_total = slopes.T
    for band in _bands(logits, target):
        labels, counted, _ = band.labels(target, ignore, len(by_total))
        p = band.upsample(logits).softmax(2)
        dz = (p * by_total).scatter_add_(2, labels, p.gather(2, labels) * by_overlap[labels])
        dz.sub_(p.mul_(dz.sum(2, keepdim=True)))
        band.spread(dz.masked_fill_(~counted, 0), gradient)


def run(call: Call) -> Tensor:
    task, logits, target, ignore, table, gradient, _ = call
    if task == "dice_sums":
        return _dice_sums(logits, target, ignore)
    if task == "argmax":
        for band in _bands(logits, target):
            target[band.image, band.rows] = band.upsample(logits).argmax(2)
    elif task == "dice_gradient":
        assert table is not None and gradient is not None
        _dice_gradient(logits, target, ignore, table, gradient)
    else:
        assert table is not None
        return (_focal if task == "focal" else _cross_entropy)(call, table)
    return logits.new_empty(0)
