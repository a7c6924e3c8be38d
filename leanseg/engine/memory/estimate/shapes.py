"""Counts memory on the meta device as a real device would use it, without data or arithmetic."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from leanseg.engine.memory.storages import StorageCounter
from leanseg.ops.recompute.atrous import unfolds_every_dilation
from leanseg.ops.recompute.history import is_repeating, tensors_in
from leanseg.ops.runtime.torch_private import cpu_has_bfloat16, in_backward

META = torch.device("meta")
_aten = torch.ops.aten
MOST_ELEMENTS = 2**31 - 2
# CUDA's kernels for these take no larger tensor, forward or backward, in some torch from 2.11 on.
# Convolutions, norms, max pooling and elementwise operators have 64-bit versions.
_INDEXED_IN_32_BITS = {
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("upsample_nearest_exact1d", "upsample_nearest_exact2d"),
    *("avg_pool2d", "adaptive_avg_pool2d", "reflection_pad2d", "replication_pad2d"),
}


class ShapeCounter(StorageCounter):
    """A meter for channels_last models on meta tensors. It adds a CPU `target`'s workspaces."""

    def __init__(self, target: str, held: Iterable[Tensor], known: dict[Hashable, Any]) -> None:
        super().__init__(META, held)
        self.target = target
        # Meta operators are written in Python and take up to milliseconds, but a network repeats
        # the same few calls. So remember their results' layouts.
        self.known = known
        self.limited = 0, ""  # the largest tensor that counts against MOST_ELEMENTS, and where

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
        if operator is _aten.add.Tensor and _sums_gradients(*args[:2]):
            return args[0], 0
        result = self._call(operator, args, kwargs)
        name = operator.__name__.partition(".")[0].lstrip("_")
        if self.target == "cuda" and name in _INDEXED_IN_32_BITS:
            read = 0 if name == "avg_pool2d" else args[0].numel()  # it counts only its result
            self.limited = max(self.limited, (max(read, result.numel()), name))
        workspace = 0
        if operator is _aten.convolution.default and result.dim() == 4:
            # The meta kernel forgets the layout, which would make later layers copy.
            result = torch.empty_like(result, memory_format=torch.channels_last)
            workspace = args[1].nbytes  # the weight, reordered
            if self.target == "cpu" and _is_emulated(result.dtype):
                workspace = _unfolded_bytes(result, args[0], args[1], args[5])
        elif self.target == "cpu" and operator is _aten.convolution_backward.default:
            workspace = _backward_bytes(*args) if args[0].dim() == 4 else 0
        return result, workspace if self.target == "cpu" else 0  # cuDNN's are left to the reserve

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        if operator.is_view or not inputs or not all(tensor.is_meta for tensor in inputs):
            return operator(*args, **kwargs)
        key = (operator, _describe(args), _describe(tuple(kwargs.items())))
        if key in self.known:
            return self.known[key](args[0])
        result = operator(*args, **kwargs)
        # Sizes and strides that were changed in place cannot be replayed.
        if key[1] == _describe(args) and (replay := _replay_of(result, args[0], inputs)):
            self.known[key] = replay
        return result


def _sums_gradients(total: Tensor, part: object) -> bool:
    """Whether this is a sum of gradients, which autograd makes in place unless it is watched."""
    return (
        in_backward()
        and not is_repeating()
        and isinstance(part, Tensor)
        and (part.shape, part.dtype) == (total.shape, total.dtype)
        and total.untyped_storage().nbytes() == total.nbytes
    )


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value).__name__, value  # 1 == 1.0, but they promote differently


def _replay_of(result: Any, first: Any, inputs: list[Tensor]) -> Callable[[Any], Any] | None:
    """Returns a function that makes a like result from a call's first argument, if one can."""
    if isinstance(result, tuple):
        parts: Any = [_replay_of(item, first, inputs) for item in result]
        return (lambda given: tuple(part(given) for part in parts)) if all(parts) else None
    if not isinstance(result, Tensor):
        return (lambda _: None) if result is None else None
    if result is first:
        return lambda given: given
    storage, layout, dtype = result.untyped_storage(), (result.shape, result.stride()), result.dtype
    is_view = any(storage is given.untyped_storage() for given in inputs)
    if is_view or not result.is_meta or storage.nbytes() != result.nbytes:
        return None
    return lambda _: torch.empty_strided(*layout, dtype=dtype, device=META)


def _is_emulated(dtype: torch.dtype) -> bool:
    """Whether PyTorch's own convolution runs, since oneDNN has no half precision for AVX2."""
    return dtype.itemsize == 2 and unfolds_every_dilation() and not cpu_has_bfloat16()


def _unfolded_bytes(y: Tensor, x: Tensor, weight: Tensor, dilation: list[int]) -> int:
    """Estimates im2col of one group: for the whole batch, or for one image if it is dilated."""
    taps, groups = weight.shape[2:].numel(), max(1, x.shape[1] // weight.shape[1])
    if taps == groups == 1 and x.shape[2:] == y.shape[2:]:
        return 0
    columns = y.nbytes // y.shape[1] * weight.shape[1] * taps // (len(x) if dilation[0] > 1 else 1)
    return columns if groups == 1 else max(columns, y.nbytes)


def _backward_bytes(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    """Estimates a CPU convolution's workspace in backward, by rules fitted to oneDNN on x86."""
    _, stride, _, dilation, *_, wanted_gradients = options
    if _is_emulated(x.dtype):
        return _unfolded_bytes(dy, x, weight, dilation)
    if not wanted_gradients[1]:
        return weight.nbytes
    batch, threads = len(x), torch.get_num_threads()
    rows, columns = weight.shape[2:]
    image, image_dy, wide_weight = x.nbytes // batch, dy.nbytes // batch, 4 * weight.numel()
    is_taller = dilation[0] * (rows - 1) >= x.shape[2]  # the kernel than the map
    if dilation[0] > 1 and (is_taller or unfolds_every_dilation()):
        # im2col, one image at a time. On small maps each thread takes images of its own.
        copies = threads if batch > 1 and dy.shape[2] * dy.shape[3] < 256 * threads else 1
        if weight.shape[1] < x.shape[1]:  # a few groups at a time
            return copies * 4 * image
        return copies * ((rows * columns + 1) * image + 4 * wide_weight)
    if weight.element_size() == 2:  # each thread transposes an image
        return min(threads, 2) * wide_weight + threads * (image + image_dy)
    return max(2 * wide_weight, threads * image_dy if max(stride) > 1 else 0)
