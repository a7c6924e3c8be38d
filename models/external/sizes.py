"""Any image size, for a network that takes only some."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.errors import UserError, is_out_of_memory
from leanseg.models.external.operators import Run

# Sizes to try for each multiple. Those for 1 round down and up at every halving.
_TRIALS = {1: ((97, 127), (132, 82)), 32: ((96, 160), (224, 128)), 64: ((128, 192), (320, 256))}


class Intake(NamedTuple):
    """How images are handed to a network."""

    multiple: tuple[int, int] = (1, 1)  # of the height and the width; zeros make up the rest
    windows: bool = False  # it takes that size alone, so larger images go in as several
    channels_last: bool = True

    def __call__(self, run: Run, images: Tensor) -> list[Tensor]:
        """The maps of the images, without the cells that lie wholly in the padding."""
        try:
            return self._run(run, images)
        except (RuntimeError, ValueError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            if is_out_of_memory(error) or "size" not in cause.lower():
                raise
            count, _, height, width = images.shape
            raise UserError(
                f"The network fails on {count} image(s) of {height}×{width} ({cause}). Use larger "
                "images or crops, and for training data.batch=2 or more."
            ) from error

    def _run(self, run: Run, images: Tensor) -> list[Tensor]:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        if self.multiple == (1, 1):
            return list(run(images.contiguous(memory_format=layout)))
        (height, width), (tall, wide) = images.shape[2:], self.multiple
        down, across = (height + tall - 1) // tall, (width + wide - 1) // wide
        if torch.compiler.is_compiling() or (height, width) != (down * tall, across * wide):
            images = F.pad(images, (0, across * wide - width, 0, down * tall - height))
        if self.windows:
            grid = images.unflatten(3, (across, wide)).unflatten(2, (down, tall))
            images = grid.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        cut = []
        for x in run(images.contiguous(memory_format=layout)):
            if self.windows:
                x = x.unflatten(0, (-1, down, across)).permute(0, 3, 1, 4, 2, 5)
                x = x.flatten(4, 5).flatten(2, 3)
            rows = (height * x.shape[2] + down * tall - 1) // (down * tall)
            columns = (width * x.shape[3] + across * wide - 1) // (across * wide)
            if torch.compiler.is_compiling() or (rows, columns) != x.shape[2:]:
                x = x.narrow(2, 0, rows).narrow(3, 0, columns)
            cut.append(x)
        return cut

    def __str__(self) -> str:
        tall, wide = self.multiple
        if self.windows:
            return f"it takes only {tall}×{wide} pixels, so it sees images in windows of that size"
        return "" if tall == 1 else f"images are padded to a multiple of {tall} for it"


@torch.no_grad()
def find_intake(
    network: nn.Module,
    run: Run,
    bands: int,
    name: str,
    window: tuple[int, int] | None = None,
    *,
    gives_logits: bool = False,
) -> Intake:
    """Finds by trial the sizes and layout that a network takes, and lays its weights out so.

    Logits get stretched over the image, so for them it also pads where that keeps them in place.
    """
    trials: dict[Intake, Sequence[tuple[int, int]]]
    trials = {Intake((multiple, multiple)): sizes for multiple, sizes in _TRIALS.items()}
    if window is not None:
        taller = (window[0] // 64 * 64 + 64, 128)  # tables of positions may end at the window
        trials = {intake: [*sizes, taller] for intake, sizes in trials.items()}
        trials[Intake(window, windows=True)] = [window]
    device = next(network.parameters()).device
    network.eval()
    for layout in (torch.channels_last, torch.contiguous_format):  # `view` may need the second
        loses_border = None
        for intake, sizes in trials.items():
            if loses_border and intake.windows:
                break
            sides: list[tuple[int, int]] = []
            try:
                for size in sizes:
                    images = torch.zeros(1, bands, *size, device=device)
                    _lay_out(network, layout)
                    last = run(images.contiguous(memory_format=layout))[-1]
                    sides += zip(size, last.shape[2:], strict=False)
            except UserError:
                raise
            except Exception as error:  # foreign code refuses a size in many ways
                if is_out_of_memory(error):
                    raise
                cause = f"{size[0]}×{size[1]}: {type(error).__name__}: {error}".partition("\n")[0]
            else:
                found = intake._replace(channels_last=layout is torch.channels_last)
                if not gives_logits or _has_one_stride(sides):
                    return found
                loses_border = loses_border or found
        if loses_border:  # at every size, so padding does not help
            return loses_border
    raise UserError(
        f"{name} fails on a float32 image of {bands} bands, at every size tried ({cause}). It must "
        "take N × bands × H × W, at least where H and W are multiples of 64."
    )


def _has_one_stride(sides: Sequence[tuple[int, int]]) -> bool:
    """Whether pairs of pixels and cells fit one stride. Rounding and then upsampling does not."""
    least = max((cells - 1) / pixels for pixels, cells in sides)
    return least < min((cells + 1) / pixels for pixels, cells in sides)


def _lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    for module in network.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and type(weight) is nn.Parameter:
            weight.data = weight.data.clone(memory_format=layout)
