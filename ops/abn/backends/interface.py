"""The primitives that each back end supplies for the layer, and the data that they share.

Every full-size tensor of one call is dense, not empty, and has the same dtype and geometry. Its
address is aligned to its element size and no more. Per-channel tensors are contiguous and have
the statistics dtype: float32, or float64 for float64 input.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import Kept, KeptBudget


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


class Partial:
    """Rows of the partial statistics, [parts, ROWS, C]. A part may have a count of 0."""

    COUNT, MEAN = 0, 1
    M2 = 2  # Σ (x − mean)²
    RESIDUAL_SQUARES = 3  # Σ r², or 0
    LOW, HIGH, RESIDUAL_LOW = 4, 5, 6  # min x, max x, and min r or 0. Read for ELU only
    ROWS = 7


class Table:
    """Rows of the channel table, [ROWS, C]: all that backward needs besides y, r and `Kept`."""

    MEAN = 0
    GAIN = 1  # x̂ = (x − mean)·gain. It is 1/σ, or 0 in a channel whose x̂ is 0 throughout
    WEIGHT, BIAS = 2, 3
    INVSTD = 4  # 1/σ, for dx
    RISK = 5  # 1 or more: x̂ cannot be recovered from y, so it is kept
    COUNT = 6  # values per channel, over all ranks
    ROWS = 7


class Norm(NamedTuple):
    """A layer's parameters and state for one call."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None  # with batch statistics: updated, if given
    running_var: Tensor | None
    batches: Tensor | None  # int64 scalar; given and incremented whenever those are updated
    momentum: float | None  # None: 1 / batches, after the increment
    eps: float
    batch_statistics: bool  # False: normalise by the running statistics
    clears_residue: bool = True  # False where no ReLU's tiny negatives can reach x


class Backend(Protocol):
    def statistics(
        self, x: Tensor, residual: Tensor | None, geometry: Geometry, activation: Activation
    ) -> Tensor:
        """Partial statistics, in as many parts as suits the back end, which may add rows."""

    def channel_table(self, partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
        """Merge any number of parts in a fixed order, and update the running statistics.

        A channel whose rms is below the residue floor gets the moments of zeros. If the mean that
        normalises it is 0, so is its gain: else 1/√eps would turn the residue into signs of z.

        `partials` is None only with frozen statistics and no backward to come; RISK is then 0.
        """

    def apply(
        self,
        x: Tensor,
        residual: Tensor | None,
        y: Tensor,
        table: Tensor,
        geometry: Geometry,
        activation: Activation,
        budget: KeptBudget | None,
    ) -> Kept | None:
        """Write y = act((x − mean)·gain·γ + β + r), where y may be x itself.

        With a budget, first copy x's channels at risk. None means that there were none.
        """

    def gradient_sums(
        self,
        dy: Tensor,
        y: Tensor,
        residual: Tensor | None,
        kept: Kept | None,
        table: Tensor,
        geometry: Geometry,
        activation: Activation,
        centre: bool,
    ) -> Tensor:
        """[3, C]: Σ dz, Σ dz·x̂ and Σ x̂. In a kept channel, x̂ and dz both come from the kept x.

        Under batch statistics the true x̂ sums to 0, so Σ x̂ measures the bias of its recovery:
        equal pixels all round the same way. `centre` takes Σ dz·Σ x̂ / COUNT off the second row.
        """

    def input_gradient(
        self,
        dy: Tensor,
        y: Tensor,
        residual: Tensor | None,
        kept: Kept | None,
        table: Tensor,
        geometry: Geometry,
        activation: Activation,
        sums: Tensor | None,
        dx: Tensor,
        dz: Tensor | None,
    ) -> None:
        """Write dx, and dz (the residual's gradient) if given. Frozen statistics have no sums."""
