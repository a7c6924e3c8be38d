"""Predicts the mask of an image of any size: whole or in tiles, at one scale or several."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from copy import copy as shallow_copy
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from leanseg.data.io.scaling import fitted_size, scaled, scaled_size
from leanseg.data.io.windows import moved
from leanseg.data.source import EVERYTHING, IGNORE, Mask, Raster, Window, absent_in, blocks
from leanseg.engine.inference.batches import Item, Piece, running_ahead
from leanseg.engine.inference.tiles import GRID, BlendedLogits, Span, spans
from leanseg.engine.inference.uncertainty import expected_pixels, uncertainty_of
from leanseg.engine.normalise import Normalise
from leanseg.errors import UserError
from leanseg.models.folding import folded
from leanseg.ops.loss.functions import upsample_argmax

WHOLE_PIXELS = 1 << 22  # unless a tile size is given, images up to this size go in one piece
TILE = 1024
BATCH_PIXELS = {"cpu": 1 << 18, "cuda": 1 << 21}  # small images and tiles share a pass up to this
MAX_SCALED_PIXELS = 2_000_000_000
BAND_VALUES = 1 << 23  # full-resolution probabilities at a time
PART = 256  # the thickness of a part, and the side of a GeoTIFF's tiles


class Part(NamedTuple):
    """A finished strip of the result."""

    window: Window
    mask: Mask  # IGNORE where the image has no data
    probabilities: NDArray[np.float32] | None  # classes × height × width; NaN there


class Predictor:
    """Turns images into masks, with a `model` that is in eval mode and on its device.

    `dtype` is the precision of its convolutions. With `fold`, the model's weights are prepared
    once, so they must not change afterwards.
    Each scale, and with `flip` its mirror image too, is one view. Their probabilities are averaged.
    `longer_side` or `image_scale` resizes every image first. A mask has its image's own size.
    With two classes, a `threshold` is the probability above which a pixel is of the second.
    Once `uncertainties` is set to a list, it gets the uncertainty of each finished image.
    """

    uncertainties: list[float] | None = None

    def __init__(
        self,
        model: nn.Module,
        normalise: Normalise,
        *,
        dtype: torch.dtype = torch.float32,
        fold: bool = True,
        scales: Sequence[float] = (1.0,),
        flip: bool = False,
        longer_side: int | None = None,
        tile: int | None = None,
        overlap: float = 0.2,
        threshold: float | None = None,
        image_scale: float | None = None,
        antialias: bool = False,
    ) -> None:
        self.model, self.dtype = folded(model, dtype) if fold else model, dtype
        self.device = next(model.parameters()).device
        self.batch_pixels = BATCH_PIXELS[self.device.type]
        self.normalise = normalise.to(self.device)
        self.scales, self.longer_side, self.image_scale = scales, longer_side, image_scale
        self.mirrors, self.antialias = (False, True) if flip else (False,), antialias
        self.tile, self.overlap, self.threshold = tile, overlap, threshold
        self.others: Sequence[Predictor] = ()  # the rest of an ensemble, whose views count too
        probe = self._logits([normalise.mean.expand(4 * GRID, 4 * GRID, -1)])
        halvings = round(math.log2(4 * GRID / probe.shape[2]))
        self.classes, self._stride = probe.shape[1], min(2 ** max(halvings, 0), GRID)

    def __call__(self, image: Raster) -> Mask:
        mask = np.empty(image.shape[:2], np.uint8)
        for part in self.parts(image):
            mask[part.window] = part.mask
        return mask

    def probabilities(self, image: Raster) -> NDArray[np.float32]:
        """Predicts each class's probability, as classes × height × width."""
        result = np.empty((self.classes, *image.shape[:2]), np.float32)
        for part in self.parts(image, probabilities=True):
            result[:, *part.window] = part.probabilities
        return result

    def parts(self, image: Raster, probabilities: bool = False) -> Iterator[Part]:
        """Yields the mask in strips. Each spans the shorter side, so that its size is bounded."""
        if not probabilities and (piece := self.piece(image)):
            yield from self._finished(lambda: self._whole([piece])[0])
        else:
            yield from self.strips(image, probabilities)

    def strips(self, image: Raster, probabilities: bool = False) -> Iterator[Part]:
        """Yields the `parts` of an image that is not one `piece`."""
        with ThreadPoolExecutor(1) as thread:  # one for all views, which bounds the memory
            yield from self._strips(image, probabilities, thread)

    def piece(self, image: Raster) -> Piece | None:
        """Reads an image for `each`, if one pass and one upsampling give its mask."""
        copy, *more = self.copies(image)
        has_votes = more or self.others or self.mirrors[1:] or self.threshold is not None
        if has_votes or self._tile(copy) or math.prod(size := image.shape[:2]) > 4 * WHOLE_PIXELS:
            return None
        absent = _absent(image, (slice(0, size[0]), slice(0, size[1])))
        return Piece(_pixels(copy, EVERYTHING), size, absent)

    def each(
        self, items: Iterable[tuple[Item, Piece | None]]
    ) -> Iterator[tuple[Item, Iterator[Part] | None]]:
        """Yields each item with its piece's `parts`, while the next pieces are predicted."""
        with ThreadPoolExecutor(1) as thread:
            for item, result in running_ahead(self._whole, items, self.batch_pixels, thread):
                yield item, self._finished(result) if result else None
                del item

    def _finished(self, result: Callable[[], tuple[Part, float]]) -> Iterator[Part]:
        part, uncertainty = result()
        if self.uncertainties is not None:
            self.uncertainties.append(uncertainty)
        yield part

    def _whole(self, pieces: list[Piece]) -> list[tuple[Part, float]]:
        """Predicts each image's mask, and its uncertainty if that is asked for."""
        logits, size = self._logits([piece.pixels for piece in pieces]), pieces[0].size
        with torch.cuda.device_of(logits):  # or the launch would end by opening GPU 0
            masks = upsample_argmax(logits, size, dtype=torch.uint8).cpu().numpy()
        results = []
        for (_, _, absent), mask, own in zip(pieces, masks, logits.split(1), strict=True):
            assert absent is not None
            is_asked = self.uncertainties is not None
            uncertainty = uncertainty_of(expected_pixels([own], absent)) if is_asked else math.nan
            part = Part((slice(0, size[0]), slice(0, size[1])), mask, None)
            results.append((_blanked(absent, part), uncertainty))
        return results

    def _strips(self, image: Raster, probabilities: bool, thread: Executor) -> Iterator[Part]:
        turned = image.shape[1] > image.shape[0]
        views = [
            member._view(image, copy, mirror, turned, thread)
            for member in (self, *self.others)
            for copy in member.copies(image)
            for mirror in self.mirrors
        ]
        height, width = max(image.shape[:2]), min(image.shape[:2])
        counts = torch.zeros(3, self.classes, dtype=torch.float64)
        for top in range(0, height, PART):
            rows = range(top, min(top + PART, height))
            window = slice(rows.start, rows.stop), slice(0, width)
            window = window[::-1] if turned else window
            absent = _absent(image, window)
            gaps = absent.T if turned else absent
            mask, shares = self._strip(views, rows, height, probabilities, gaps, counts)
            if turned:
                mask, shares = mask.mT, shares.mT
            part = Part(window, mask.numpy(), shares.numpy() if probabilities else None)
            yield _blanked(absent, part)
        if self.uncertainties is not None:
            self.uncertainties.append(uncertainty_of(counts))

    def _strip(
        self,
        views: list[BlendedLogits],
        rows: range,
        height: int,
        probabilities: bool,
        absent: NDArray[np.bool_],
        counts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Computes the mask of `rows`, and any probabilities. Adds to the uncertainty's counts."""
        width = absent.shape[1]
        mask = torch.empty(len(rows), width, dtype=torch.uint8)
        shares = torch.empty(self.classes * probabilities, len(rows), width, dtype=torch.float32)
        votes = len(views) > 1 or self.threshold is not None
        step = max(1, BAND_VALUES // (self.classes * width))
        for top in range(0, len(rows), step):
            own = slice(top, top + step)
            bands = [view.stretched(rows[own], height) for view in views]
            shape = len(rows[own]), width
            if self.uncertainties is not None:
                counts += expected_pixels(bands, absent[own])
            if votes or probabilities:
                mean = _summed_probabilities(bands, shape)[0].div_(len(views))
                shares[:, own] = mean[: len(shares)]
            if not votes:
                mask[own] = upsample_argmax(bands[0], shape, dtype=torch.uint8)[0]
            else:
                mask[own] = mean.argmax(0) if self.threshold is None else mean[1] > self.threshold
        return mask, shares

    def copies(self, image: Raster) -> list[Raster]:
        """Resizes the image to each scale, as the network is to see it."""
        if image.shape[2] != len(self.normalise.mean):
            raise UserError(
                f"the image has {image.shape[2]} bands, and the model was trained on "
                f"{len(self.normalise.mean)}. Use images like those that it was trained on."
            )
        base = fitted_size(image.shape[0], image.shape[1], self.longer_side)
        base = scaled_size(*base, self.image_scale)
        return [
            scaled(image, _view_size(image, base, scale), self.antialias) for scale in self.scales
        ]

    def _tile(self, pixels: Raster) -> int | None:
        """Returns the side of a tile, or None if these pixels go in one piece."""
        height, width = pixels.shape[:2]
        if self.tile is None:
            return TILE if height * width > WHOLE_PIXELS else None
        return self.tile if max(height, width) > self.tile else None

    @torch.no_grad()
    def _logits(self, images: list[Tensor]) -> Tensor:
        low = self.dtype != torch.float32
        autocast = torch.autocast(self.device.type, self.dtype) if low else nullcontext()
        with autocast, torch.cuda.device_of(self.normalise.mean):  # a new thread starts on GPU 0
            logits: Tensor = self.model(self.normalise(torch.stack(images).to(self.device))).main
        if not logits.isfinite().all():
            exact = 'Use train.precision=fp32, or precision="fp32" in leanseg.load.'
            fix = exact if self.dtype == torch.float16 else "Its weights or the pixels are damaged."
            raise UserError(f"the model's output is not finite. {fix}")
        return logits

    def _view(
        self, image: Raster, pixels: Raster, mirror: bool, turned: bool, thread: Executor
    ) -> BlendedLogits:
        """Sets up the tiles of one scale and mirroring. `turned` swaps rows and columns."""
        height, width = pixels.shape[:2]
        tile = self._tile(pixels) or max(height, width)
        down = spans(height, tile, self.overlap, self._stride, mirrored=False)
        across = spans(width, tile, self.overlap, self._stride, mirrored=mirror)
        outer, inner = (across, down) if turned else (down, across)

        def read(first: Span, second: Span) -> tuple[tuple[int, int], Piece | None]:
            rows, columns = (second, first) if turned else (first, second)
            window, cells = (rows.pixels, columns.pixels), (len(rows.weights), len(columns.weights))
            is_blank = _is_blank(image, window, pixels.shape)
            return cells, None if is_blank else Piece(_pixels(pixels, window), cells)

        def run(pieces: list[Piece]) -> Sequence[Tensor]:
            logits = self._logits([p.pixels.flip(1) if mirror else p.pixels for p in pieces])
            logits = (logits.flip(3) if mirror else logits).float()
            if logits.shape[2:] != pieces[0].size:  # a network that rounds down, or has patches
                logits = F.interpolate(logits, pieces[0].size, mode="bilinear")
            return logits.permute(0, 2, 3, 1).unbind()

        def tiles() -> Iterator[Tensor]:
            pieces = starmap(read, product(outer, inner))
            # One tile has nothing to overlap with, and on a new thread cuDNN would plan afresh.
            alone = ((cells, piece and partial(_first, run, piece)) for cells, piece in pieces)
            ahead = running_ahead(run, pieces, self.batch_pixels, thread)
            for cells, result in ahead if len(outer) * len(inner) > 1 else alone:
                logits = result() if result else self.normalise.mean.new_zeros(*cells, self.classes)
                yield logits.transpose(0, 1) if turned else logits

        return BlendedLogits(tiles(), outer, inner)


def ensemble(predictors: Sequence[Predictor]) -> Predictor:
    """Joins predictors with the same classes and views, to average their probabilities."""
    joined = shallow_copy(predictors[0])
    joined.others = predictors[1:]
    return joined


def _first(run: Callable[[list[Piece]], Sequence[Tensor]], piece: Piece) -> Tensor:
    return run([piece])[0]


def _pixels(image: Raster, window: Window) -> Tensor:
    pixels = image[window]
    is_plain = pixels.flags.writeable and min(pixels.strides) >= 0  # as torch needs it
    return torch.from_numpy(pixels if is_plain else pixels.copy())


def _view_size(image: Raster, base: tuple[int, int], scale: float) -> tuple[int, int]:
    height, width = scaled_size(*base, scale)
    if height * width > max(MAX_SCALED_PIXELS, 4 * image.shape[0] * image.shape[1]):
        raise UserError(f"scaled by {scale:g} the image has {width}×{height} pixels. Scale less.")
    return height, width


def _is_blank(image: Raster, tile: Window, size: Sequence[int]) -> bool:
    """Whether no pixel with data is in the tile, or near enough for its logits to reach it."""
    top, bottom, left, right = (
        min(max(0, round(edge * image.shape[axis] / size[axis])), image.shape[axis])
        for axis in (0, 1)
        for edge in (tile[axis].start - 2 * GRID, tile[axis].stop + 2 * GRID)
    )
    inside = (moved(block, top, left) for block in blocks((bottom - top, right - left)))
    return (
        bottom > top
        and right > left
        and all(
            (absent := absent_in(image, window)) is not None and absent.all() for window in inside
        )
    )


def _absent(image: Raster, window: Window) -> NDArray[np.bool_]:
    """Finds the pixels of a window that have no data. It reads a block of the image at a time."""
    result = np.zeros([span.stop - span.start for span in window], bool)
    for block in blocks(result.shape):
        if (absent := absent_in(image, moved(block, window[0].start, window[1].start))) is not None:
            result[block] = absent
    return result


def _blanked(absent: NDArray[np.bool_], part: Part) -> Part:
    """Marks the pixels of a part where the image has no data."""
    part.mask[absent] = IGNORE
    if part.probabilities is not None:
        np.copyto(part.probabilities, np.nan, where=absent)
    return part


def _summed_probabilities(views: list[Tensor], size: tuple[int, int]) -> Tensor:
    total = F.interpolate(views[0], size, mode="bilinear").softmax(1)
    for logits in views[1:]:
        total += F.interpolate(logits, size, mode="bilinear").softmax(1)
    return total
