"""A loss function of the user's, in the place of the cross-entropy."""

from collections.abc import Callable

import torch
from torch import Tensor

from leanseg.data.source import IGNORE
from leanseg.engine.training.objective import Objective
from leanseg.errors import UserError
from leanseg.ops.upsample import upsample


class OwnLoss(Objective):
    """A step's loss is the mean over its batches, since nothing says how the function weighs."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], aux_weight: float) -> None:
        super().__init__(fused=False, aux_weight=aux_weight)
        self.function = function

    def forward(
        self, main: Tensor, aux: Tensor | None, masks: Tensor, mass: Tensor, batches: int
    ) -> Tensor:
        loss = self._of(main, masks)
        if aux is not None:
            loss = loss + self.aux_weight * self._of(aux, masks)
        return loss / batches

    def _of(self, logits: Tensor, masks: Tensor) -> Tensor:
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
