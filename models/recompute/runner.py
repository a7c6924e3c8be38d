"""How a step runs its layers: as plain PyTorch, or with a recipe for each tensor it may drop.

A block's forward names the kind of each tensor that it makes. Whether that tensor is then held
until backward is up to the step's schedule (see plan.py).
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.models.layers import Conv, saves_input
from leanseg.models.recompute.plan import HoldSchedule
from leanseg.ops.modules import ABN
from leanseg.ops.recompute.dropout import repeatable_mask
from leanseg.ops.recompute.pooling import lean_global_average, lean_max_pool, max_pool
from leanseg.ops.recompute.tape import ALWAYS, NEVER, Recipe, Tape
from leanseg.ops.runtime.torch_private import has_forward_hooks, has_pre_hooks

# "held" is never dropped. "cheap" always is, until its own step's backward. "passing" is saved by
# no layer, but a recipe may need it. The others are the schedule's.
Kind = Literal["held", "cheap", "passing", "narrow", "wide", "shortcut", "output", "normalised"]


@dataclass(frozen=True)
class Runner:
    tape: Tape | None = None
    schedule: HoldSchedule = HoldSchedule()  # noqa: RUF009

    def enter(self) -> "Runner":
        if self.tape is not None:
            self.tape.position = self.schedule.position
        return self

    def call(self, recipe: Recipe, *inputs: Tensor, kind: Kind = "cheap") -> Tensor:
        """`recipe(*inputs)`, for a function without side effects."""
        return self._release(recipe(*inputs), recipe, inputs, kind)

    def conv(self, conv: Conv, x: Tensor, kind: Kind = "held") -> Tensor:
        y, convolve = self._convolve(conv, x)
        return self._release(y, convolve, (x,), kind)

    def conv_add(self, conv: Conv, x: Tensor, shortcut: Tensor, kind: Kind) -> Tensor:
        y, convolve = self._convolve(conv, x)
        total = y.add_(shortcut)
        return self._release(total, lambda x, r: convolve(x).add_(r), (x, shortcut), kind)

    def conv_norm(
        self, conv: Conv, norm: ABN, x: Tensor, kind: Kind = "held", residual: Tensor | None = None
    ) -> Tensor:
        residuals = () if residual is None else (residual,)
        if has_forward_hooks(norm):
            return self.norm(norm, self.conv(conv, x), kind, residual)
        if not saves_input(norm):
            y, convolve = self._convolve(conv, x)
            y = _protected(y) if has_forward_hooks(conv) else y
            y, again = self._normalise(norm, y, residual)
            return self._release(y, lambda x, *r: again(convolve(x), *r), (x, *residuals), kind)
        # A standard norm saves the convolution's output, so that is the tensor to schedule.
        if kind == "output":
            return self.norm(norm, self.conv(conv, x, "wide"), "output", residual)
        after: Kind = "passing" if kind == "shortcut" else "normalised"
        return self.norm(norm, self.conv(conv, x, kind), after, residual)

    def norm(
        self, norm: ABN, x: Tensor, kind: Kind = "normalised", residual: Tensor | None = None
    ) -> Tensor:
        if not isinstance(norm, ABN):  # reverted, it cannot repeat a call: its output is held
            return norm(x, residual)
        if has_forward_hooks(norm):  # one may store x, or change the output as no recipe would
            return norm(_protected(x), residual)
        y, again = self._normalise(norm, x, residual)
        if norm.inplace and not saves_input(norm):
            return y  # x is gone, so there is nothing to rebuild y from
        return self._release(y, again, (x,) if residual is None else (x, residual), kind)

    def max_pool(self, x: Tensor) -> Tensor:
        if self.tape is None or not x.requires_grad:
            return max_pool(x)
        return self._release(lean_max_pool(x), max_pool, (x,), "output")

    def global_average(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, 1) if self.tape is None else lean_global_average(x)

    def dropout(self, x: Tensor, p: float, training: bool, *, channels: bool = False) -> Tensor:
        if p == 0 or not training:
            return x
        if self.tape is None:
            return F.dropout2d(x, p) if channels else F.dropout(x, p)
        mask, draw_again = repeatable_mask(x, p, channels)
        self.tape.release(mask, draw_again, hold_from=self.schedule.position)
        return self.call(torch.mul, x, mask)

    def _convolve(self, conv: Conv, x: Tensor) -> tuple[Tensor, Recipe]:
        """The recipe holds this call's weight: by backward, the layer may have another."""
        if self.tape is None:
            return conv(x), conv
        if has_pre_hooks(conv):  # one may set the weight, as pruning does
            y = conv(x)
            return y, partial(conv, lean_weight=conv.weight)
        weight: Tensor = conv.weight
        again = partial(conv, lean_weight=weight)
        dtype = self.tape.autocast_dtype
        if dtype is not None and weight.dtype != torch.float64:
            # Make autocast's copies here, so that the tape knows where they come from.
            x, weight = self._cast(x, dtype), self._cast(weight, dtype)
        return conv(x, lean_weight=weight), again

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.tape is not None
        copy = tensor.to(dtype)
        if copy is not tensor:
            self.tape.release(copy, lambda source: source.to(dtype), tensor, hold_from=NEVER)
        return copy

    def _normalise(self, norm: ABN, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Recipe]:
        if self.tape is None:
            return norm(x, residual), norm
        repeats: list[Recipe] = []
        y = norm(x, residual, repeats)
        return y, lambda x, residual=None: repeats[0](x, residual)

    def _release(
        self, tensor: Tensor, recipe: Recipe, inputs: tuple[Tensor, ...], kind: Kind
    ) -> Tensor:
        # The frozen start of a network saves nothing, and recipes would keep its tensors alive.
        if self.tape is not None and tensor.requires_grad:
            fixed = {"held": ALWAYS, "cheap": self.schedule.position, "passing": NEVER}
            hold_from = fixed[kind] if kind in fixed else getattr(self.schedule, kind)
            self.tape.release(tensor, recipe, *inputs, hold_from=hold_from)
        return tensor


def _protected(x: Tensor) -> Tensor:
    """The same values, for a hook to store: the in-place layer never overwrites a view."""
    return x.view_as(x)


PLAIN = Runner()
