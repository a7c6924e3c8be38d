"""The training loss of one batch, from low-resolution logits and full-size masks."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.config.schema import Config
from leanseg.data.source import IGNORE, DataSet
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


class OwnLoss(Objective):
    """A loss function of the user's, in the place of the cross-entropy.

    A step's loss is the mean over its batches, since nothing says how the function weighs pixels.
    """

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


def make_objective(
    cfg: Config, data_set: DataSet, device: torch.device, ranks: int = 1
) -> Objective:
    if "loss" in cfg.from_python:
        return _own_loss(cfg, device)
    weights = cfg.loss.class_weights
    if weights == "balanced":  # training has put the numbers here; other commands only need shapes
        weights = [1.0] * len(data_set.classes)
    if weights is not None and len(weights) != len(data_set.classes):
        raise UserError(
            f"loss.class_weights has {len(weights)} numbers for {len(data_set.classes)} classes. "
            "Give one for each class, or use loss.class_weights=balanced."
        )
    return Objective(
        fused=cfg.loss.fused,
        class_weights=weights,
        smoothing=cfg.loss.smoothing,
        dice=1.0 if cfg.loss.dice == "auto" else cfg.loss.dice,  # as with the weights
        aux_weight=cfg.loss.aux_weight,
        focal=cfg.loss.focal,
        ohem=cfg.loss.ohem,
        joint_ranks=ranks if cfg.bn.name.endswith("_sync") else 1,
    )


def _own_loss(cfg: Config, device: torch.device) -> Objective:
    if device.type == "meta":  # the user's code may read values, so PyTorch's loss stands in
        return Objective(fused=False, aux_weight=cfg.loss.aux_weight)
    if cfg.given is None or (loss := cfg.given.loss) is None:
        raise UserError("This run's loss was a function in Python: give it again, as loss=.")
    if isinstance(loss, torch.nn.Module) and loss.state_dict():  # its tensors go to the device
        loss = copy_of(loss)
    return OwnLoss(loss, cfg.loss.aux_weight)
