"""Launches a Triton kernel on its tensors' device and that device's current stream."""

import warnings
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit along the first grid axis, the only one used


class Launcher:
    """Calls a compiled kernel directly, skipping the work that Triton repeats on every launch.

    That is safe because the kernel is specialised on no argument's value (see `kernel`): the
    dtypes and the constants alone decide which compiled variant a call needs.
    """

    def __init__(self, kernel: Any, warps: int = 4) -> None:
        self.kernel = kernel
        self.warps = warps
        self.compiled: dict[tuple[object, ...], Any] = {}

    def __call__(
        self,
        device: int,
        programs: int,
        tensors: tuple[Tensor | None, ...],
        numbers: tuple[float, ...],
        constants: tuple[object, ...],
        registers: int | None = None,  # the most that a thread may use
    ) -> None:
        if not 0 < programs <= MAX_PROGRAMS:
            raise ValueError(f"cannot launch {programs} programs: CUDA allows 1 to {MAX_PROGRAMS}")
        grid, arguments = (programs, 1, 1), (*tensors, *numbers, *constants)
        if INTERPRETED:
            with warnings.catch_warnings():  # NumPy objects to infinities in unused branches
                warnings.simplefilter("ignore", RuntimeWarning)
                self.kernel[grid](*arguments)
            return
        cuda = driver.active
        previous = cuda.get_current_device()
        if previous != device:
            cuda.set_current_device(device)
        try:
            key = (device, constants, registers, *[None if t is None else t.dtype for t in tensors])
            compiled = self.compiled.get(key)
            if compiled is None:
                compiled = self.kernel.warmup(
                    *arguments, grid=grid, num_warps=self.warps, maxnreg=registers
                )
                self.compiled[key] = compiled
            compiled[grid](*arguments, stream=cuda.get_current_stream(device))
        finally:
            if previous != device:
                cuda.set_current_device(previous)
