"""What happens when a back end's kernels cannot start."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def falling_back(failure: str, forced: str | None) -> Iterator[None]:
    """Turns an error in the block into a warning, unless LEANSEG_BACKEND forced the back end."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # says nothing about the back end
    except Exception as error:  # compilers and drivers fail in many ways
        reason = f"{failure} ({type(error).__name__}: {error})"
        if forced:
            raise RuntimeError(f"{reason}. Unset LEANSEG_BACKEND to fall back.") from error
        warnings.warn(
            f"leanseg: {reason}. Using the torch back end, which is slower but as lean.",
            RuntimeWarning,
            stacklevel=1,
        )
