"""Launches a Triton kernel on its tensors' device and that device's current stream."""

import warnings
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit along the first grid axis, the only one used


class Launch:
    """A kernel with its device, its grid and its last arguments. A call gives the first ones.

    It keeps the compiled kernel's handle, and skips the work that Triton repeats on every launch.
    That is safe because the kernel is specialised on no argument's value (see `kernel`). But each
    call must have the first call's dtypes, with None in the same places.
    """

    def __init__(
        self,
        kernel: Any,
        device: int,
        programs: int,
        last: tuple[object, ...],
        threads: int = 128,
        registers: int | None = None,  # the most that a thread may use
    ) -> None:
        if not 0 < programs <= MAX_PROGRAMS:
            raise ValueError(f"cannot launch {programs} programs: CUDA allows 1 to {MAX_PROGRAMS}")
        self.kernel, self.device, self.programs, self.last = kernel, device, programs, last
        self.threads, self.registers = threads, registers
        self.compiled: Any = None
        self._gpu: Any = None if INTERPRETED else driver.active

    def __call__(self, *first: Tensor | float | None) -> None:
        gpu, device = self._gpu, self.device
        if gpu is None:
            self._interpret(first)
        elif (previous := gpu.get_current_device()) != device:
            gpu.set_current_device(device)
            try:
                self(*first)
            finally:
                gpu.set_current_device(previous)
        else:
            if self.compiled is None:
                self._compile(first)
            stream = gpu.get_current_stream(device)
            self._run(self.programs, 1, 1, stream, *self._handles, *first, *self.last)

    def _compile(self, first: tuple[object, ...]) -> None:
        target = self._gpu.get_current_target()
        options: dict[str, int | None] = {"num_warps": max(1, self.threads // target.warp_size)}
        if target.backend == "cuda":  # ROCm's compiler has no such limit
            options["maxnreg"] = self.registers
        compiled = self.kernel.warmup(*first, *self.last, grid=(self.programs,), **options)
        self._run = compiled.run  # loads the binary, and so comes before `function`
        # The three Nones stand for the hooks of Triton's own profiler.
        self._handles = compiled.function, compiled.packed_metadata, None, None, None
        self.compiled = compiled

    def _interpret(self, first: tuple[object, ...]) -> None:
        with warnings.catch_warnings():  # NumPy objects to infinities in unused branches
            warnings.simplefilter("ignore", RuntimeWarning)
            self.kernel[(self.programs,)](*first, *self.last)


class Launcher:
    """Makes a new `Launch` for each call, which is slower than holding one."""

    def __init__(self, kernel: Any, warps: int = 4) -> None:
        self.kernel, self.warps = kernel, warps

    def __call__(
        self,
        device: int,
        programs: int,
        tensors: tuple[Tensor | None, ...],
        numbers: tuple[float, ...],
        constants: tuple[object, ...],
        registers: int | None = None,
    ) -> None:
        launch = Launch(self.kernel, device, programs, constants, 32 * self.warps, registers)
        launch(*tensors, *numbers)
