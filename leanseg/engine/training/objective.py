"""The training loss of one batch, from low-resolution logits and full-size masks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.data.source import IGNORE
from leanseg.ops.loss import stock
from leanseg.ops.loss.functions import upsample_cross_entropy, upsample_dice
from leanseg.ops.upsample import upsample


class Objective(nn.Module):
    """Cross-entropy, with an optional Dice term and an optional auxiliary head.

    The cross-entropy is a sum over pixels, divided by `mass`: the step's `labelled_weight`. A mean
    of the batches' means would be wrong wherever their counts of ignored pixels differ.

    With `ohem`, a batch's sum is the mean of its hard pixels times its own labelled weight. How
    many pixels of the step are hard is not known until its last batch has run.
    """

    weights: Tensor | None

    def __init__(
        self,
        *,
        fused: bool = True,
        class_weights: Sequence[float] | None = None,
        smoothing: float = 0.0,
        dice: float = 0.0,
        aux_weight: float = 0.4,
        focal: float = 0.0,
        ohem: float = 0.0,
        joint_ranks: int = 1,  # whose batches count as one, as they do for synchronised norms
    ) -> None:
        super().__init__()
        self.fused, self.smoothing, self.dice, self.aux_weight = fused, smoothing, dice, aux_weight
        self.focal, self.ohem, self.joint_ranks = focal, ohem, joint_ranks
        weights = torch.tensor(class_weights, dtype=torch.float32) if class_weights else None
        self.register_buffer("weights", weights)

    def labelled_weight(self, masks: Tensor) -> Tensor:
        """The number of labelled pixels, each counted with its class's weight."""
        if self.weights is None:
            return (masks != IGNORE).sum().double()
        table = F.pad(self.weights, (0, IGNORE + 1 - len(self.weights)))
        return table[masks.int()].sum(dtype=torch.float64)

    mass = labelled_weight  # its released name

    def forward(
        self, main: Tensor, aux: Tensor | None, masks: Tensor, mass: Tensor, batches: int
    ) -> Tensor:
        """This batch's share of the loss of a step, which has `batches` batches over all ranks."""
        total = self._cross_entropy(main, masks)
        if aux is not None:
            total = total + self.aux_weight * self._cross_entropy(aux, masks)
        loss = total / torch.where(mass > 0, mass, 1).to(total.dtype)  # all ignored: 0, not NaN
        if self.dice:
            dice = upsample_dice(main, masks, IGNORE, across_ranks=self.joint_ranks > 1)
            if self.joint_ranks > 1:  # each rank has the whole value, but only its own gradient
                dice = dice + (self.joint_ranks - 1) * (dice - dice.detach())
            loss = loss + self.dice / batches * dice
        return loss

    def _cross_entropy(self, logits: Tensor, masks: Tensor) -> Tensor:
        if self.fused:
            return upsample_cross_entropy(
                logits,
                masks,
                IGNORE,
                self.weights,
                label_smoothing=self.smoothing,
                reduction="scaled_sum",
                focal=self.focal,
                ohem=self.ohem,
            )
        if self.focal or self.ohem:
            options = self.smoothing, self.focal, self.ohem, "scaled_sum"
            return stock.cross_entropy(logits, masks, self.weights, IGNORE, *options)
        # In float32 from the start, as under CUDA's autocast: the backward of upsampling adds with
        # atomics, which in 16 bits lose a good part of the gradient.
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(
            upsample(wide, masks.shape[-2:]),
            masks.long(),
            self.weights,
            ignore_index=IGNORE,
            reduction="sum",
            label_smoothing=self.smoothing,
        )
