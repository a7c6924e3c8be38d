"""Blends a large image's low-resolution logits from overlapping tiles, a row of tiles at a time.

Tiles start on the network's own grid, so their logits line up without resampling, and the result
has the size that one pass over the whole image would give.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

GRID = 32  # a multiple of every stride inside leanseg's own networks


class Span(NamedTuple):
    """A tile's extent along one axis."""

    pixels: slice
    cells: slice  # of the logits
    weights: Tensor  # one a cell; those of all spans add up to 1


def spans(length: int, tile: int, overlap: float, stride: int, mirrored: bool) -> list[Span]:
    """Spreads the fewest tiles that cover `length` evenly. `mirrored` starts at the far end."""
    tile = math.ceil(tile / GRID) * GRID
    last = max(0, math.ceil((length - tile) / GRID))  # in units of GRID, as is `reach`
    reach = max(1, int(tile * (1 - overlap)) // GRID)
    gaps = math.ceil(last / reach)
    starts = [GRID * (last * i // max(gaps, 1)) for i in range(gaps + 1)]
    cells = math.ceil(length / stride)
    total = torch.zeros(cells)
    found = []
    for start in starts:
        stop = min(start + tile, length)
        low, high = start // stride, math.ceil(stop / stride)
        if mirrored:
            start, stop, low, high = length - stop, length - start, cells - high, cells - low
        rising = torch.arange(high - low) + 0.5
        tent = torch.minimum(rising, rising.flip(0))  # a tile sees least at its edges
        total[low:high] += tent
        found.append(Span(slice(start, stop), slice(low, high), tent))
    found.sort(key=lambda span: span.pixels.start)
    return [span._replace(weights=span.weights / total[span.cells]) for span in found]


class BlendedLogits:
    """An image's logits, computed from tiles as rows are asked for. Rows above are forgotten.

    `tiles` yields the logits of each tile, row by row, as height × width × classes.
    """

    def __init__(self, tiles: Iterator[Tensor], down: list[Span], across: list[Span]) -> None:
        self._height: int = down[-1].cells.stop
        self._coming = enumerate(_blended_rows(tiles, down, across))
        self._held: dict[int, Tensor] = {}

    def stretched(self, rows: range, height: int) -> Tensor:
        """Resizes the logits to `height`, and returns `rows` of them. Call it from the top down.

        The result is 1 × classes × rows × the logits' own width.
        """
        position = (2 * torch.arange(rows.start, rows.stop) + 1) * self._height - height
        low = position.clamp_(min=0) // (2 * height)
        weight = (position - low * 2 * height) / (2 * height)
        high = (low + 1).clamp_(max=self._height - 1)
        first, last = int(low[0]), int(high[-1])
        self._held = {index: row for index, row in self._held.items() if index >= first}
        while last not in self._held:
            index, row = next(self._coming)
            if index >= first:
                self._held[index] = row
        window = torch.stack(list(self._held.values()))
        tall = window[low - first].lerp_(window[high - first], weight.to(window).view(-1, 1, 1))
        return tall[None].permute(0, 3, 1, 2)


def _blended_rows(
    tiles: Iterator[Tensor], down: list[Span], across: list[Span]
) -> Iterator[Tensor]:
    band: Tensor | None = None  # one row of tiles, with what earlier rows add to it
    ends = [span.cells.start for span in down[1:]] + [down[-1].cells.stop]
    for row, end in zip(down, ends, strict=True):
        for column in across:
            logits = next(tiles)
            if band is None:
                tallest = max(len(span.weights) for span in down)
                band = logits.new_zeros(tallest, across[-1].cells.stop, logits.shape[2])
            weights = torch.outer(row.weights, column.weights).to(logits)
            band[: len(logits), column.cells].addcmul_(logits, weights[..., None])
            del logits
        assert band is not None
        finished = end - row.cells.start
        for index in range(finished):
            yield band[index].clone()
        band[: len(band) - finished] = band[finished:].clone()
        band[len(band) - finished :] = 0
