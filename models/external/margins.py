"""Keeps the maps of a network with unpadded convolutions in place on the image.

Such a network loses a border, and its maps would shift if they were stretched over the image. So
the image gets a margin of zeros, and each map is cut to the cells that lie on the image.

The border follows from shapes alone, so the meta device finds the same. At a "tight" size, the
least that gives its number of cells, no layer drops a last row. Every map then lies in the middle
of the input, and what its cells do not cover is lost half on each side.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.external.operators import Run, Shape, watching, windows_of

Shapes = list[Shape]  # of each map

SIDE = 512  # where measuring starts: room for a U-Net that is one level deeper than the classic
LONGEST_PERIOD = 128


class Axis(NamedTuple):
    """The tight sizes of the height or the width, and the pixels that each map loses at them."""

    period: int
    phase: int  # a tight size, modulo the period
    borders: tuple[int, ...]  # both ends together; negative for a map that is larger than its input

    def padding(self, side: int) -> tuple[int, int]:
        """The zeros before and after an image, which bring it to a tight size."""
        least = side + max(0, *self.borders)
        whole = (least + self.period - 1 - self.phase) // self.period * self.period + self.phase
        end = (whole + side) // 2  # a sum, since ONNX would round a negative term the other way
        return end - side, whole - end

    def span(self, side: int, cells: int, index: int) -> tuple[Any, Any]:
        """The first of a map's cells on the image and their number, to the nearest cell."""
        before, after = self.padding(side)
        border = self.borders[index]
        covered = before + side + after - border
        first, stop = (
            torch.sym_max(0, (2 * edge - border) * cells + covered) // (2 * covered)
            for edge in (before, before + side)
        )
        return first, torch.sym_max(1, stop - first)


class Margin(NamedTuple):
    """Runs a network on padded images, and cuts its maps back."""

    down: Axis
    across: Axis

    def __call__(self, run: Run, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        maps = run(self.around(images))
        cut = []
        for index in range(len(self.down.borders)):
            x = maps[index]
            x = x.narrow(2, *self.down.span(height, x.shape[2], index))
            cut.append(x.narrow(3, *self.across.span(width, x.shape[3], index)))
        return cut

    def around(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return F.pad(images, (*self.across.padding(width), *self.down.padding(height)))


def find_margin(network: nn.Module, run: Run, bands: int) -> Margin | None:
    """The margin that a network needs, or None if its maps are in place without one."""
    if not any(map(_may_move_edges, network.modules())) and not any(
        window.is_pooling and window.stride == 1 != window.reach and window.cells > 1
        for window in windows_of(network, run, bands)
    ):
        return None
    device = next(network.parameters()).device
    network.eval()

    @cache
    def shapes(count: int, side: int) -> Shapes | None:
        with watching() as watch:  # it sees through last resizes, which would hide a lost border
            maps = run(torch.zeros(count, bands, side, side, device=device))
            return [watch.origin(x)[0] for x in maps]
        return None

    for count in (0, 1):  # an empty batch costs no arithmetic, but not all code takes one
        half, whole = shapes(count, SIDE // 2), shapes(count, SIDE)
        if half and whole == [(2 * rows, 2 * columns) for rows, columns in half]:
            return None  # it pads by itself

        def taken(side: int, count: int = count) -> tuple[int, Shapes]:
            """The next size that the network takes, with its maps."""
            for size in range(side, side + LONGEST_PERIOD // 2):
                if found := shapes(count, size):
                    return size, found
            raise LookupError

        try:
            margin = Margin(_measure(taken, 0), _measure(taken, 1))
        except LookupError:
            continue
        in_place = all(-axis.period <= border <= 0 for axis in margin for border in axis.borders)
        return None if in_place else margin
    return None


def _measure(taken: Callable[[int], tuple[int, Shapes]], axis: int) -> Axis:
    """Finds two tight sizes in a row. Raises LookupError unless the others follow from them."""

    def cells(side: int) -> int:
        return taken(side)[1][-1][axis]

    def next_tight(side: int) -> tuple[int, list[int]]:
        sides = range(side, side + LONGEST_PERIOD + 1)
        size, maps = taken(sides[bisect_right(sides, cells(side), key=cells)])
        return size, [shape[axis] for shape in maps]

    size, first = next_tight(SIDE)
    later, second = next_tight(size)
    period, gains = later - size, [b - a for a, b in zip(first, second, strict=True)]
    periods = LONGEST_PERIOD // period + 1
    if min(gains) < 1 or cells(size + periods * period) != first[-1] + periods * gains[-1]:
        raise LookupError
    borders = (size - n * period // gain for n, gain in zip(first, gains, strict=True))
    return Axis(period, size % period, tuple(borders))


def _may_move_edges(module: nn.Module) -> bool:
    """Whether a module is a convolution whose padding does not match its kernel, or may run one."""
    if not isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        weights = (w for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w))
        return any(w.dim() == 4 and w.shape[2:] != (1, 1) for w in weights)  # for F.conv2d
    if module.padding == "same":
        return False
    padding = (0, 0) if isinstance(module.padding, str) else module.padding
    axes = zip(module.kernel_size, module.dilation, padding, module.stride, strict=True)
    return any(not 0 <= step * (size - 1) - 2 * pad < stride for size, step, pad, stride in axes)


def align_features(features: nn.Module, bands: int) -> None:
    """Gives a timm feature network its margin, inside whatever decoder calls it."""
    if margin := find_margin(features, features, bands):
        original: Any = type(features)

        def forward(self: Any, images: Tensor) -> Sequence[Tensor]:
            run: Run = partial(original.forward, self)
            return self.margin(run, images) if self.margin else run(images)

        features.__class__ = type(original.__name__, (original,), {"forward": forward})
        vars(features)["margin"] = margin


def margins_in(model: nn.Module) -> dict[nn.Module, Margin]:
    """The parts of a model that run with a margin."""
    found = ((part, vars(part).get("margin")) for part in model.modules())
    return {part: margin for part, margin in found if isinstance(margin, Margin)}
