"""Whether a GPU can be used, and the settings that keep its results and its limits honest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from leanseg.errors import UserError

_NO_CODE = ("no kernel image is available", "invalid device function")  # CUDA's and ROCm's words
_BUSY = "busy or unavailable"


class GpuBusy(UserError):
    """The card is in exclusive mode, and another process has it."""


@cache
def require_usable(device: torch.device) -> None:
    """torch.cuda.is_available() is true also for a card on which no kernel can run."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if _BUSY in str(error):
            raise GpuBusy(
                f"{device} takes one process at a time (exclusive mode), and another has it. End "
                "that process, or choose a free GPU with CUDA_VISIBLE_DEVICES."
            ) from None
        if not any(words in str(error) for words in _NO_CODE):
            raise
        raise UserError(_what_to_install(device)) from None


def _what_to_install(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    if torch.version.hip:
        fix = "Install a ROCm build of torch for this card"
    elif (card.major, card.minor) < (7, 5):  # CUDA 13 dropped these, and torch 2.15 CUDA 12.6
        fix = (
            'Install the CUDA 12.6 build, with: pip install --force-reinstall "torch<2.15" '
            "torchvision --index-url https://download.pytorch.org/whl/cu126"
        )
    else:
        fix = "Install the build for the newest CUDA, from https://pytorch.org/get-started/locally/"
    return (
        f"torch {torch.__version__} has no code for the {card.name} ({architecture}), only for "
        f"{', '.join(torch.cuda.get_arch_list())}. {fix}\nOr use train.device=cpu."
    )


def allow_tf32(allowed: bool) -> None:
    """For the whole process. By default cuDNN rounds float32 inputs to 10 bits, from Ampere on."""
    torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def within_the_card(device: torch.device) -> Iterator[None]:
    """Makes the allocator fail at the card's own free memory.

    On Windows and WSL the driver would spill to host memory, so that a size fits, and crawls.
    """
    if device.type != "cuda":
        yield
        return
    # With no limit set, the cudaMallocAsync allocator answers far more than 1.
    before = min(1.0, torch.cuda.get_per_process_memory_fraction(device))
    free, total = torch.cuda.mem_get_info(device)
    room = (free + torch.cuda.memory_reserved(device)) / total
    torch.cuda.set_per_process_memory_fraction(min(before, room), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
