"""The two decorators of the Triton code: `kernel` is launched, and `inline` is called from one."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without recompiling for the value or the alignment of any argument."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


inline: Callable[[Callable[..., Any]], Any] = triton.jit
