"""The training loss of one batch, from low-resolution logits and full-size masks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.config.schema import LossConfig
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from leanseg.models.external.copies import copy_of
from leanseg.ops.loss import stock
from leanseg.ops.loss.functions import upsample_cross_entropy, upsample_dice
from leanseg.ops.upsample import upsample


class Objective(nn.Module):
    """Cross-entropy, with an optional Dice term and an optional auxiliary head.

    The cross-entropy is a sum over pixels, divided by `mass`: the step's `labelled_weight`. A mean
    of the batches' means would be wrong wherever their counts of ignored pixels differ.

    With `ohem`, a batch's sum is the mean of its hard pixels times its own labelled weight. How
    many pixels of the step are hard is not known until its last batch has run.

    The batches of `joint_ranks` ranks count as one in Dice, as they do for synchronised norms.
    """

    weights: Tensor | None

    def __init__(self, loss: LossConfig, classes: int, joint_ranks: int = 1) -> None:
        super().__init__()
        self.loss, self.joint_ranks = loss, joint_ranks
        # Training has settled `auto` and `balanced` by now. Other commands only need the shapes.
        self.dice = 1.0 if loss.dice == "auto" else loss.dice
        weights = [1.0] * classes if loss.class_weights == "balanced" else loss.class_weights
        if weights and len(weights) != classes:
            raise UserError(
                f"loss.class_weights has {len(weights)} numbers for {classes} classes. "
                "Give one for each class, or use loss.class_weights=balanced."
            )
        tensor = torch.tensor(weights, dtype=torch.float32) if weights else None
        self.register_buffer("weights", tensor)

    def labelled_weight(self, masks: Tensor) -> Tensor:
        """The number of labelled pixels, each counted with its class's weight."""
        if self.weights is None:
            return (masks != IGNORE).sum().double()
        table = F.pad(self.weights, (0, IGNORE + 1 - len(self.weights)))
        return table[masks.int()].sum(dtype=torch.float64)

    def forward(
        self, main: Tensor, aux: Tensor | None, masks: Tensor, mass: Tensor, batches: int
    ) -> Tensor:
        """This batch's share of the loss of a step, which has `batches` batches over all ranks."""
        total = self._head_loss(main, masks)
        if aux is not None:
            total = total + self.loss.aux_weight * self._head_loss(aux, masks)
        loss = total / torch.where(mass > 0, mass, 1).to(total.dtype)  # all ignored: 0, not NaN
        if self.dice:
            dice = upsample_dice(main, masks, IGNORE, across_ranks=self.joint_ranks > 1)
            if self.joint_ranks > 1:  # each rank has the whole value, but only its own gradient
                dice = dice + (self.joint_ranks - 1) * (dice - dice.detach())
            loss = loss + self.dice / batches * dice
        return loss

    def _head_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        weights, smoothing = self.weights, self.loss.smoothing
        focal, ohem = self.loss.focal, self.loss.ohem
        if self.loss.fused:
            options = {"label_smoothing": smoothing, "focal": focal, "ohem": ohem}
            return upsample_cross_entropy(
                logits, masks, IGNORE, weights, reduction="scaled_sum", **options
            )
        return stock.cross_entropy(
            logits, masks, weights, IGNORE, smoothing, focal, ohem, "scaled_sum"
        )


class OwnLoss(Objective):
    """The user's loss function. Each batch weighs 1, since nothing says how it weighs pixels."""

    def __init__(self, loss: LossConfig, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(LossConfig(aux_weight=loss.aux_weight), classes=0)
        if isinstance(function, nn.Module) and function.state_dict():
            function = copy_of(function)  # its tensors go to the device
        self.function = function

    def labelled_weight(self, masks: Tensor) -> Tensor:
        return masks.new_ones((), dtype=torch.float64)

    def _head_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        try:
            loss = self.function(upsample(logits.float(), masks.shape[-2:]), masks.long())
        except Exception as error:
            error.add_note(
                "Your loss got logits of N × classes × H × W, and masks of N × H × W. These have "
                f"{IGNORE} for pixels to ignore, which the padding of a crop has too."
            )
            raise
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"{list(loss.shape)} values" if isinstance(loss, Tensor) else repr(type(loss))
            raise UserError(f"The loss returns {found}. Return one number, as a tensor.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(
                "No gradient can pass through what the loss returns. Compute it from the logits, "
                "without argmax, detach or item. For no labels, return 0 * logits.sum()."
            )
        return loss.reshape(()).float()
