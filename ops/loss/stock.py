"""The losses and the argmax on stock operators, which hold the upsampled logits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.exchange import total_sums
from leanseg.ops.loss.backends.interface import focus_of, working_dtype
from leanseg.ops.upsample import upsample


def _upsampled(logits: Tensor, size: Sequence[int]) -> Tensor:
    # The backward of upsampling adds with atomics, which in 16 bits lose much of the gradient.
    wide = logits.to(working_dtype(logits))
    if size[0] == 0 or size[1] == 0:  # which interpolate refuses
        return wide[:, :, :1, :1].expand(-1, -1, *size)
    return upsample(wide, size)


def _ratio(total: Tensor, count: Tensor) -> Tensor:
    """Divides a total by its count, and gives 0 where nothing is counted."""
    return total * (count != 0) / count.where(count != 0, 1)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore: int,
    smoothing: float,
    focal: float,
    ohem: float,
    reduction: str,
) -> Tensor:
    full, labels = _upsampled(logits, target.shape[1:]), target.long()
    given = None if weight is None else weight.to(full.dtype)  # with smoothing, ones cost memory
    weight = full.new_ones(full.shape[1]) if given is None else given
    if (focus := focus_of(focal, ohem, logits.shape[1])) is None:
        total = F.cross_entropy(
            full, labels, given, ignore_index=ignore, reduction="sum", label_smoothing=smoothing
        )
        if reduction != "mean":
            return total
        counted = labels != ignore
        return _ratio(total, (weight[labels * counted] * counted).sum())
    log_p = full.log_softmax(1)
    del full  # as large as log_p, and not kept for backward
    losses = F.nll_loss(log_p, labels, weight, ignore_index=ignore, reduction="none")
    if smoothing:
        smooth = (log_p * weight[:, None, None]).sum(1)
        losses = (1 - smoothing) * losses - smoothing / len(weight) * smooth
    counted = labels != ignore
    labels = labels * counted
    at_label = log_p.gather(1, labels[:, None])[:, 0]
    if focus.exponent:  # not from 1 − p, which cancels, and whose root has no finite slope at 0
        odds = log_p.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - at_label
        losses = losses * (focus.exponent * F.logsigmoid(odds)).exp()
    else:  # exact enough for a comparison, and needs no copy of log_p
        odds = (-at_label.detach()).expm1().log()
    kept = counted & ~(odds <= focus.least_odds)
    total = (losses * kept).where(counted, 0).sum()
    if reduction == "sum":
        return total
    mean = _ratio(total, (weight[labels] * kept).sum())
    return mean if reduction == "mean" else mean * (weight[labels] * counted).sum()


def dice(logits: Tensor, target: Tensor, ignore: int, joint: bool = False) -> Tensor:
    labels = target.long()[:, None]
    counted, axes = labels != ignore, (0, 2, 3)
    p = _upsampled(logits, target.shape[1:]).softmax(1) * counted
    own = (labels == torch.arange(p.shape[1], device=p.device)[:, None, None]) & counted
    overlap = (p.gather(1, labels * counted) * own).sum(axes)  # gather refuses a bad label
    sums = torch.stack([overlap, p.sum(axes), own.sum(axes).to(p.dtype)])
    if joint:  # the other ranks' terms are constants here
        sums = total_sums(sums.detach(), None) + (sums - sums.detach())
    overlap, predicted, labelled = sums
    score = 2 * overlap / (predicted + labelled).clamp(min=1)  # clamps absent classes only
    return _ratio(((1 - score) * (labelled > 0)).sum(), (labelled > 0).sum())


def argmax(logits: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _upsampled(logits.detach(), size).argmax(1).to(dtype)
