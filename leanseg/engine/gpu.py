"""Checks that a GPU can be used, and sets its float32 precision and its memory limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from leanseg.errors import UserError

_NO_CODE = ("no kernel image is available", "invalid device function")  # CUDA's and ROCm's words
_BUSY = "busy or unavailable"

# float32's precision is set for each operator. One that is "none" follows its library, and that
# follows torch.backends. The older flags are stored apart, and raise if read while they disagree.
_backends: Any = torch.backends
_CUDNN = _backends.cudnn.conv, _backends.cudnn.rnn
_ONEDNN = _backends.mkldnn.conv, _backends.mkldnn.rnn, _backends.mkldnn.matmul
_OPERATORS = (*_CUDNN, *_ONEDNN, _backends.cuda.matmul)


class GpuBusy(UserError):
    """The card is in exclusive mode, and another process has it."""


@cache
def require_usable(device: torch.device) -> None:
    """Refuses a card on which no kernel can run, which torch.cuda.is_available() accepts."""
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
    """Sets whether a GPU's float32 convolutions and matrix products round to 10 bits.

    It holds for the whole process, whatever was set before. A CPU always gets true float32.
    """
    has_level = _swap_levels("none", "none", "none")[:2] != ("none", "none")
    at_default = all(each.fp32_precision == "tf32" for each in _CUDNN)
    _swap_levels("ieee", "ieee", "ieee")
    at_default &= all(each.fp32_precision == "ieee" for each in _CUDNN)
    # In newer torch, cuDNN's operators follow the levels until they are first set, and no call
    # brings that back. So whoever relies on a level keeps it.
    if has_level and at_default:
        _backends.cudnn.fp32_precision = "tf32" if allowed else "ieee"
    else:
        _backends.cudnn.allow_tf32 = allowed
    _backends.cuda.matmul.allow_tf32 = allowed
    for each in _ONEDNN:
        each.fp32_precision = "ieee"


@contextmanager
def precision_restored() -> Iterator[None]:
    """Puts all of torch's settings for float32 back after this block."""
    in_effect = [each.fp32_precision for each in _OPERATORS]
    levels = _swap_levels("none", "none", "none")
    operators = [each.fp32_precision for each in _OPERATORS]  # as set, now that none can follow
    cudnn_flag, matmul_flag = _older_flags()
    _set_operators(operators)
    _swap_levels(*levels)
    try:
        yield
    finally:
        _swap_levels("none", "none", "none")
        if _older_flags()[0] != cudnn_flag:
            _backends.cudnn.allow_tf32 = cudnn_flag
        torch.set_float32_matmul_precision(matmul_flag)
        _set_operators(operators)
        _swap_levels(*levels)
        for each, value in zip(_OPERATORS, in_effect, strict=True):
            if each.fp32_precision != value:  # cuDNN's default, which reads as "tf32" but follows
                each.fp32_precision = "none"


def _older_flags() -> tuple[bool, str]:
    """Reads cuDNN's allow_tf32 and the matmul precision. It overwrites the operators' settings."""
    # With the operators set so, the matmul flag can be read, and cuDNN's raises only if false.
    _set_operators(["tf32"] * len(_CUDNN) + ["ieee"] * (len(_OPERATORS) - len(_CUDNN)))
    try:
        return _backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:
        return False, torch.get_float32_matmul_precision()


def _set_operators(values: list[str]) -> None:
    for each, value in zip(_OPERATORS, values, strict=True):
        if each.fp32_precision != value:  # which leaves cuDNN's default alone
            each.fp32_precision = value


def _swap_levels(everything: str, cuda: str, onednn: str) -> tuple[str, str, str]:
    """Sets the three levels above the operators, and returns what they were set to."""
    old, _backends.fp32_precision = _backends.fp32_precision, "none"
    old_cuda, _backends.cudnn.fp32_precision = _backends.cudnn.fp32_precision, cuda
    # Assigning to mkldnn.fp32_precision would set torch.backends' own.
    old_onednn = _backends.mkldnn.set_flags(None, None, None, onednn)[-1]
    _backends.fp32_precision = everything
    return old, old_cuda, old_onednn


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
