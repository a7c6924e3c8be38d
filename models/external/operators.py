"""Watches a network's convolutions, poolings and resizes, whether modules or functions run them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from leanseg.errors import is_out_of_memory

Run = Callable[[Tensor], Sequence[Tensor]]  # images to maps, each N × C × rows × columns
Shape = tuple[int, ...]  # rows and columns

_MAX_POOL = "input", "kernel_size", "stride", "padding", "dilation", "ceil_mode"
_ARGUMENTS = {
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation"),
    "avg_pool2d": ("input", "kernel_size", "stride", "padding", "ceil_mode"),
    "max_pool2d": _MAX_POOL,
    "max_pool2d_with_indices": _MAX_POOL,
}


class Window(NamedTuple):
    """One axis of a convolution or a pooling that ran."""

    cells: int  # of its result
    stride: int = 1
    reach: int = 1  # the least input that gives a cell: its kernel, less its padding
    is_pooling: bool = False

    @property
    def is_patch(self) -> bool:
        """Whether it rounds a size down to whole cells."""
        return self.reach == self.stride > 1


class Watch(TorchFunctionMode):
    """Records the windows and resizes of a forward pass.

    It follows a resized map through whatever keeps its size and joins it to no other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.windows: list[Window] = []
        self.resizes: list[tuple[Shape, Shape]] = []  # from and to
        self._origins = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if names := _ARGUMENTS.get(getattr(func, "__name__", "")):
            self.windows += _windows(dict(zip(names, args, strict=False)) | kwargs, result)
        if not (isinstance(result, Tensor) and result.dim() == 4):
            return result
        inputs = list(_maps_in([*args, *kwargs.values()]))
        if func is F.interpolate:
            cells, resizes = self.origin(inputs[0])
            self._origins[result] = cells, resizes | {len(self.resizes)}
            self.resizes.append((inputs[0].shape[2:], result.shape[2:]))
        elif origins := [self.origin(x) for x in inputs if x.shape[2:] == result.shape[2:]]:
            shapes, resized = zip(*origins, strict=True)
            self._origins.pop(result, None)  # it may be an input, changed in place
            if len(set(shapes)) == 1:
                self._origins[result] = shapes[0], frozenset().union(*resized)
        return result

    def origin(self, x: Tensor) -> tuple[Shape, frozenset[int]]:
        """A map's shape before the resizes that led to it, and their places in `resizes`."""
        return self._origins.get(x) or (tuple(x.shape[2:]), frozenset())


def _maps_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _maps_in(value)
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.dim() == 4:
            yield value


def _windows(given: dict[str, Any], result: Any) -> Iterator[Window]:
    is_pooling = "weight" not in given
    kernel = given["kernel_size"] if is_pooling else given["weight"].shape[2:]
    padding = given.get("padding", 0)
    stride = given.get("stride") or (kernel if is_pooling else 1)
    values = kernel, stride, 0 if isinstance(padding, str) else padding, given.get("dilation", 1)
    for axis, cells in enumerate((result[0] if type(result) is tuple else result).shape[-2:]):
        size, step, pad, dilation = (
            int(v[axis % len(v)] if isinstance(v, Sequence) else v) for v in values
        )
        reach = dilation * (size - 1) + 1 - 2 * pad - (step - 1) * given.get("ceil_mode", False)
        yield Window(cells, step, 1 if padding == "same" else reach, is_pooling)


@contextmanager
def watching() -> Iterator[Watch]:
    """Watches the block's operators, and hides its errors: foreign code refuses sizes many ways."""
    try:
        with torch.no_grad(), Watch() as watch:
            yield watch
    except Exception as error:
        if is_out_of_memory(error):
            raise


def windows_of(network: nn.Module, run: Run, bands: int, side: int = 128) -> list[Window]:
    """Lists the windows that run on a square image until any failure, and one for each map."""
    images = torch.zeros(1, bands, side, side, device=next(network.eval().parameters()).device)
    with watching() as watch:
        maps = run(images)
        watch.windows += [Window(cells) for x in maps for cells in x.shape[2:]]
    return watch.windows
