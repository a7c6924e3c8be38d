"""From an image of any size to its mask: whole or in tiles, at one scale or several."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from leanseg.data.source import Image, Mask, fitted_size
from leanseg.engine.inference.normalise import Normalise
from leanseg.engine.inference.tiles import GRID, BlendedLogits, spans
from leanseg.errors import UserError
from leanseg.ops.loss.functions import upsample_argmax

WHOLE_PIXELS = 1 << 22  # unless a tile size is given, images up to this size go in one piece
TILE = 1024
MAX_SCALED_PIXELS = 2_000_000_000
BAND_VALUES = 1 << 23  # full-resolution probabilities at a time

Combine = Callable[[list[Tensor], tuple[int, int]], Tensor]  # the views' logits, at full size


class Predictor:
    """`model` is in eval mode, on its device. `dtype` is the precision of its convolutions.

    Each scale, and with `flip` its mirror image too, is one view. Their probabilities are averaged.
    `longer_side` resizes every image before the scales apply. A mask has its image's own size.
    """

    def __init__(
        self,
        model: nn.Module,
        normalise: Normalise,
        *,
        dtype: torch.dtype = torch.float32,
        scales: Sequence[float] = (1.0,),
        flip: bool = False,
        longer_side: int | None = None,
        tile: int | None = None,
        overlap: float = 0.2,
    ) -> None:
        self.model, self.dtype = model, dtype
        self.device = next(model.parameters()).device
        self.normalise = normalise.to(self.device)
        self.scales, self.longer_side = scales, longer_side
        self.mirrors = (False, True) if flip else (False,)
        self.tile, self.overlap = tile, overlap
        with torch.no_grad():
            probe = self._logits(normalise.mean.expand(1, 4 * GRID, 4 * GRID, -1))
        halvings = round(math.log2(4 * GRID / probe.shape[2]))
        self._classes, self._stride = probe.shape[1], min(2 ** max(halvings, 0), GRID)

    @torch.no_grad()
    def __call__(self, image: Image) -> Mask:
        size, copies = image.shape[:2], self._copies(image)
        if len(copies) == len(self.mirrors) == 1 and self.takes_whole(copies[0]):
            return self.whole(copies[0][None], size)[0].cpu().numpy()
        return self._fill(torch.empty(size, dtype=torch.uint8), copies, _vote).numpy()

    @torch.no_grad()
    def probabilities(self, image: Image) -> NDArray[np.float32]:
        """Classes × height × width."""
        result = torch.empty(self._classes, *image.shape[:2], dtype=torch.float32)
        self._fill(result, self._copies(image), _summed_probabilities)
        return result.div_(len(self.scales) * len(self.mirrors)).numpy()

    def _copies(self, image: Image) -> list[Tensor]:
        """One for each scale."""
        if image.shape[2] != len(self.normalise.mean):
            raise UserError(
                f"the image has {image.shape[2]} bands, and the model was trained on "
                f"{len(self.normalise.mean)}. Use images like those that it was trained on."
            )
        is_plain = image.flags.writeable and min(image.strides) >= 0  # as torch needs it
        pixels = torch.from_numpy(image if is_plain else image.copy())
        base = fitted_size(image.shape[0], image.shape[1], self.longer_side)
        return [_resized(pixels, base, scale) for scale in self.scales]

    def _fill(self, result: Tensor, copies: list[Tensor], combine: Combine) -> Tensor:
        """In bands that lie across the shorter side, which bounds their size."""
        turned = result.shape[-1] > result.shape[-2]
        views = [self._view(copy, mirror, turned) for copy in copies for mirror in self.mirrors]
        target = result.mT if turned else result
        height, width = target.shape[-2:]
        step = max(1, BAND_VALUES // (self._classes * width))
        for top in range(0, height, step):
            rows = range(top, min(top + step, height))
            bands = [view.stretched(rows, height) for view in views]
            target[..., rows.start : rows.stop, :] = combine(bands, (len(rows), width))[0]
        return result

    def takes_whole(self, pixels: Tensor) -> bool:
        return self._tile(pixels) is None

    @torch.no_grad()
    def whole(self, batch: Tensor, size: Sequence[int]) -> Tensor:
        """N×H×W×bands, each in one piece and one view, to masks of `size` on the device."""
        return upsample_argmax(self._logits(batch), size, dtype=torch.uint8)

    def _tile(self, pixels: Tensor) -> int | None:
        """The side of a tile, or None if these pixels go in one piece."""
        height, width = pixels.shape[:2]
        if self.tile is None:
            return TILE if height * width > WHOLE_PIXELS else None
        return self.tile if max(height, width) > self.tile else None

    def _logits(self, batch: Tensor) -> Tensor:
        low = self.dtype != torch.float32
        with torch.autocast(self.device.type, self.dtype) if low else nullcontext():
            logits: Tensor = self.model(self.normalise(batch.to(self.device))).main
        if not logits.isfinite().all():
            fix = "Use train.precision=fp32." if low else "Its weights or the pixels are damaged."
            raise UserError(f"the model's output is not finite. {fix}")
        return logits

    def _view(self, pixels: Tensor, mirror: bool, turned: bool) -> BlendedLogits:
        height, width = pixels.shape[:2]
        tile = self._tile(pixels) or max(height, width)
        down = spans(height, tile, self.overlap, self._stride, mirrored=False)
        across = spans(width, tile, self.overlap, self._stride, mirrored=mirror)

        def run(rows: slice, columns: slice) -> Tensor:
            piece = pixels[None, rows, columns]
            logits = self._logits(piece.flip(2)).flip(3) if mirror else self._logits(piece)
            cells = tuple(math.ceil(side / self._stride) for side in piece.shape[1:3])
            if logits.shape[2:] != cells:  # a network that rounds down, or has patches of 14
                logits = F.interpolate(logits.float(), cells, mode="bilinear")
            return logits[0].permute(1, 2, 0).float()

        if turned:
            return BlendedLogits(lambda x, y: run(y, x).transpose(0, 1), across, down)
        return BlendedLogits(run, down, across)


def _resized(pixels: Tensor, base: tuple[int, int], scale: float) -> Tensor:
    height, width = (max(1, round(side * scale)) for side in base)
    if (height, width) == pixels.shape[:2]:
        return pixels
    if height * width > MAX_SCALED_PIXELS:
        raise UserError(f"scaled by {scale:g} the image has {width}×{height} pixels. Scale less.")
    planes = pixels[None].permute(0, 3, 1, 2)
    planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return planes[0].permute(1, 2, 0)


def _vote(views: list[Tensor], size: tuple[int, int]) -> Tensor:
    if len(views) == 1:
        return upsample_argmax(views[0], size, dtype=torch.uint8)
    return _summed_probabilities(views, size).argmax(1)


def _summed_probabilities(views: list[Tensor], size: tuple[int, int]) -> Tensor:
    total = F.interpolate(views[0], size, mode="bilinear").softmax(1)
    for logits in views[1:]:
        total += F.interpolate(logits, size, mode="bilinear").softmax(1)
    return total
