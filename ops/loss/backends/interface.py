"""The tasks that each back end runs for the fused loss, and the geometry they share.

Logits are N × C × h × w with any strides. A target is N × H × W, contiguous, uint8 or int64.
Neither is empty. Every other float tensor has the working dtype: float32, or float64 for float64
logits. Tables are contiguous. A gradient has the logits' shape and arrives filled with zeros.

A logit below LEAST_LOGIT is read as that, since interpolating a class's −inf would give NaN.

A label that is neither a class nor `ignore` is counted as bad. It is never used as an index.

Along one axis, output pixel d lies at ((2d + 1)·size − full) / (2·full) in the logits. The floor of
that is its *cell*, from −1 to size − 1, and the remainder is the weight of the next logit. The
first and last cells lie outside the outermost logits and repeat them. All back ends work this out
in integers, so that they agree on every pixel's cell at any size.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

LEAST_LOGIT = -1e36  # the kernels have their own copies


def working_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


class Focus(NamedTuple):
    """How the focal loss weighs a pixel. The defaults give plain cross-entropy.

    With p the label's probability and q = 1 − p, a pixel's *odds* are log(q / p): the logsumexp of
    the other classes' logits, less the label's. Both p and q follow from them without cancelling,
    and log q stays exact where q itself would underflow.
    """

    exponent: float = 0.0  # γ
    least_odds: float = -math.inf  # drops the pixels whose odds are at most this, which keeps NaN


def focus_of(focal: float, ohem: float, classes: int) -> Focus | None:
    """The focus for the loss's options, or None if plain cross-entropy is the same."""
    if classes == 1 or not (focal or 0 < ohem < 1):  # one class loses nothing; every p is below 1
        return None
    return Focus(focal, math.log(1 - ohem) - math.log(ohem)) if 0 < ohem < 1 else Focus(focal)


class Call(NamedTuple):
    """One task for a back end, which returns a vector of sums.

    cross_entropy: The sums are the pixels' losses, their class weights, and the bad labels. The
    table is [C, 3]: hard, soft and the class weight. A pixel with label t loses
    −hard[t]·log p[t] − Σ soft[c]·log p[c]. `gradient`, if given, receives that of the summed loss.

    focal: As cross_entropy, with a fourth sum: the kept pixels' class weights. C is at least 2.
    A pixel's loss L is its cross-entropy times a factor F: q^γ if it is kept, else 0. With
    S = Σ soft and push = F·q·(hard[t] + S) + γ·p·L, the gradient is F·(S − soft[t]) − push for
    the label, and push·p[c]/q − F·soft[c] for the others. p[c]/q is the softmax of the other
    classes alone, so nothing is divided by q.

    dice_sums: Σ p·[label = c], Σ p and Σ [label = c] for each class in turn, then the bad labels.

    dice_gradient: Fills `gradient`. The table is [C, 2]: the loss's derivatives by the first two
    of each class's sums.

    argmax: Fills `target` with the first of the largest classes.
    """

    task: Literal["cross_entropy", "focal", "dice_sums", "dice_gradient", "argmax"]
    logits: Tensor
    target: Tensor
    ignore: int = 0
    table: Tensor | None = None
    gradient: Tensor | None = None
    focus: Focus = Focus(0.0, 0.0)  # read by `focal` alone

    def count_of_sums(self) -> int:
        if self.task == "dice_sums":
            return 3 * self.logits.shape[1] + 1
        return {"cross_entropy": 3, "focal": 4}.get(self.task, 0)


LossBackend = Callable[[Call], Tensor]
