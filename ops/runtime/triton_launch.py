"""Declares Triton kernels, and launches one on its tensors' device and its current stream."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit along the first grid axis, the only one used

inline: Callable[[Callable[..., Any]], Any] = triton.jit  # for a function that a kernel calls


def kernel(function: Callable[..., None]) -> Any:
    """Declares a Triton kernel that no argument's value or alignment compiles again."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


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
