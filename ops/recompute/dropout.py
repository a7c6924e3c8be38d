"""Dropout masks that can be drawn a second time, and so need not be kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from leanseg.ops.runtime.gradients import BATCHED


def repeatable_mask(x: Tensor, p: float, channels: bool) -> tuple[Tensor, Callable[[], Tensor]]:
    """0 or 1/(1 − p) for each value of x, or for each channel; and a function to draw it again.

    The first draw advances the device's generator, just as `F.dropout` does on a CPU. Later
    draws leave it alone.
    """
    like = x.new_empty(*x.shape[:2], 1, 1) if channels else x
    shape, strides, dtype, device = like.shape, like.stride(), x.dtype, x.device

    def draw(generator: torch.Generator | None) -> Tensor:
        mask = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return mask.bernoulli_(1 - p, generator=generator).div_(1 - p)

    if device.type == "meta":
        return draw(None), lambda: draw(None)
    if device.type == "cpu":
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(device).get_rng_state(device)

    def draw_again() -> Tensor:
        try:
            return draw(torch.Generator(device).set_state(state))
        except RuntimeError as error:
            if "vmap" not in str(error):  # it forbids random numbers, and has no public flag
                raise
            raise RuntimeError(
                f"a dropout mask cannot be drawn again for {BATCHED}. Take one gradient at a "
                "time, or build the model with lean=False and recompute='none'."
            ) from error

    return draw(None), draw_again
