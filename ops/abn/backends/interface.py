"""The primitives that each back end supplies for the layer, and the data that they share.

Every full-size tensor of one call is dense, not empty, and has the same dtype and geometry. Its
address is aligned to its element size and no more. Per-channel tensors are contiguous and have
the statistics dtype: float32, or float64 for float64 input.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.layout import Geometry


class Partial:
    """Rows of the partial statistics, [parts, ROWS, C]. A part may have a count of 0."""

    COUNT, MEAN = 0, 1
    M2 = 2  # Σ (x − mean)²
    LOW, HIGH = 3, 4  # min x and max x. Read for ELU only
    ROWS = 5


class Table:
    """Rows of the channel table, [ROWS, C]: all that backward needs besides x or y."""

    MEAN, INVSTD = 0, 1  # x̂ = (x − mean)·invstd
    WEIGHT, BIAS = 2, 3
    RISK = 4  # below 1, y gives x̂ back. Needs partials, and an activation that can be inverted
    COUNT = 5  # values per channel, over all ranks. Needs partials
    ROWS = 6


class Norm(NamedTuple):
    """A layer's parameters and state for one call."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None  # with batch statistics: updated, if given
    running_var: Tensor | None
    batches: Tensor | None  # int64 scalar, which is incremented. Only where those are updated
    momentum: float | None  # None: 1 / batches, after the increment
    eps: float
    batch_statistics: bool  # False: normalise by the running statistics


class Forward(NamedTuple):
    """The tensors and settings from which the layer's output is computed."""

    x: Tensor
    residual: Tensor | None
    table: Tensor
    geometry: Geometry
    activation: Activation


class Backward(NamedTuple):
    """The tensors and settings that a backward pass reads. It has x, y or both.

    x̂ comes from x if that is given, and else by inverting y. The activation's slope comes from y
    if that is given, and else from z, made again from x exactly as `apply` made it.
    """

    dy: Tensor
    x: Tensor | None
    y: Tensor | None
    table: Tensor
    geometry: Geometry
    activation: Activation


class Backend(Protocol):
    def statistics(self, x: Tensor, geometry: Geometry, activation: Activation) -> Tensor:
        """Partial statistics, in as many parts as suits the back end, which may add rows."""

    def channel_table(self, partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
        """Merge any number of parts in a fixed order, and update the running statistics.

        `partials` may be None with frozen statistics.
        """

    def apply(self, call: Forward, y: Tensor) -> None:
        """Write y = act((x − mean)·invstd·γ + β + r), where y may be x itself."""

    def gradient_sums(self, call: Backward, centre: bool) -> Tensor:
        """Sum dz, dz·x̂ and x̂ for each channel, into a [3, C] tensor.

        Under batch statistics the true x̂ sums to 0, so Σ x̂ measures the bias of its recovery:
        equal pixels all round the same way. `centre` takes Σ dz·Σ x̂ / COUNT off the second row.
        """

    def input_gradient(
        self, call: Backward, sums: Tensor | None, dx: Tensor, dz: Tensor | None
    ) -> None:
        """Write dx, and dz (the residual's gradient) if given. Frozen statistics have no sums.

        Each of the two may be x or y itself.
        """
