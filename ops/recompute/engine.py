"""`recomputing`: the block in which a forward pass is recorded, planned, and kept lean."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from leanseg.ops.abn.function import activated_norm, is_exporting, norm_arguments
from leanseg.ops.recompute.atrous import atrous_conv, is_worthwhile
from leanseg.ops.recompute.history import tensors_in
from leanseg.ops.recompute.planner import LEVELS, Plan, Plans
from leanseg.ops.recompute.recorder import Recorder, current_recorder, is_plain, local
from leanseg.ops.recompute.saved import unpack
from leanseg.ops.runtime.torch_private import (
    CAN_RECORD,
    may_hook_saved_tensors,
    needs_stock_operators,
)

# These give a tensor's memory to code that may write to it without raising its version.
_EXPOSING = {
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.share_memory_),
    *(Tensor.apply_, Tensor.map_, Tensor.map2_),
    *(Tensor.storage, Tensor.untyped_storage, Tensor.__cuda_array_interface__.__get__),
    *(Tensor.data.__get__, Tensor.data.__set__),  # type: ignore[attr-defined]
}
_plans: "weakref.WeakKeyDictionary[nn.Module, Plans]" = weakref.WeakKeyDictionary()


@contextmanager
def recomputing(model: nn.Module, recompute: str = "max", *, after: int = 0) -> Iterator[None]:
    """Runs the model's forward pass in this block so that backward needs less memory.

    `recompute` is none, lean, light or max. Each pass is planned from the model's last one, so the
    first is slower. `after` is the peak, in bytes, of what runs between the block and its backward.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"recomputing takes a torch.nn.Module, got {type(model).__name__}")
    if recompute not in LEVELS:
        raise ValueError(f"recompute must be none, lean, light or max, not {recompute!r}")
    if torch.compiler.is_compiling() and recompute != "none":
        raise RuntimeError("recomputing cannot be compiled: use one of it and torch.compile")
    if recompute == "none" or not can_record():
        yield
        return
    local.recorder = recorder = Recorder(_plans.setdefault(model, Plans()), recompute)
    plan: Plan = ()
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # it would hold a copy of every weight
        with saved_tensors_hooks(recorder.pack, unpack), recorder, _Functions(recorder):
            yield
        plan = recorder.make_plan(after)
    finally:
        local.recorder = None
        torch.set_autocast_cache_enabled(was_caching)
        recorder.finish(plan)


def can_record() -> bool:
    """Whether a pass would save something for backward, and is not being recorded already."""
    if local.recorder is not None or not (CAN_RECORD and torch.is_grad_enabled()):
        return False
    return may_hook_saved_tensors() and not (needs_stock_operators() or is_exporting())


class _Functions(TorchFunctionMode):
    """Sees what no operator shows, and runs our own kernels where they give the same result."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func is F.conv2d:
            result = _convolve(*args, **kwargs)
        elif func is F.batch_norm and self.recorder.fuses_norms:
            result = _normalise(*args, **kwargs)
        elif func is F.adaptive_avg_pool2d:
            result = _average(*args, **kwargs)
        elif func is torch.cat:
            if (result := func(*args, **kwargs)).grad_fn is not None and is_plain(result):
                result.grad_fn.register_hook(_parted)
        elif func in _EXPOSING:
            for tensor in tensors_in(args):
                self.recorder.expose(tensor)
        return func(*args, **kwargs) if result is None else result


def _recorder_for_kernels() -> Recorder | None:
    """None inside a checkpoint, whose second run comes after the block and must do the same."""
    return current_recorder() if torch.is_grad_enabled() and not needs_stock_operators() else None


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """`F.conv2d`, if the atrous operator or the recorder itself does it quicker."""
    if (recorder := _recorder_for_kernels()) is None or input.dim() != 4 or type(padding) is str:
        return None
    if type(dilation) is tuple and is_worthwhile(dilation[0]) and (input.is_cpu or input.is_meta):
        keeps_size = padding == dilation == (dilation[0],) * 2 and stride == (1, 1)
        is_simple = bias is None and groups == 1 and weight.shape[2:] == (3, 3)
        if keeps_size and is_simple and is_plain(input) and is_plain(weight):
            return atrous_conv(input, weight, dilation[0]) if input.is_floating_point() else None
    return recorder.convolve(input, weight, bias, stride, padding, dilation, groups)


def _parted(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """Copies of `cat`'s gradients. As a view, a skip connection's would keep the whole alive."""
    return tuple(None if part is None else part.clone() for part in gradients)


def _average(input: Tensor, output_size: Any) -> Tensor | None:
    """Global pooling of a channels_last map. Stock's gradient is in the other layout, and slow."""
    is_global = type(output_size) in (int, tuple) and output_size in (1, (1, 1))
    if not is_global or _recorder_for_kernels() is None or input.dim() != 4:
        return None
    if not is_plain(input) or input.stride(1) != 1 or not input.numel():
        return None
    return input.permute(0, 2, 3, 1).mean((1, 2), keepdim=True).permute(0, 3, 1, 2)


def _normalise(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """`F.batch_norm`, if the layer's kernels give it, in the layout that stock would."""
    tensors = tensors_in([input, *args, *kwargs.values()])
    if _recorder_for_kernels() is None or not all(map(is_plain, tensors)):
        return None
    if not (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)):
        return None
    try:
        norm = norm_arguments(input, *args, **kwargs)
    except (ValueError, TypeError):
        return None  # stock has its own error for these
    return activated_norm(input, None, norm, "identity", 0.0, False, None)
