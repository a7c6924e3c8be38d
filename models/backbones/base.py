"""What the backbones share: each gives three feature maps for the heads to read."""

from typing import NamedTuple

from torch import Tensor, nn

from leanseg.models.layers import Conv


class Features(NamedTuple):
    low: Tensor  # at stride 4, for the V3+ decoder
    middle: Tensor  # the stage before the last, for the auxiliary head
    high: Tensor


class Channels(NamedTuple):
    """The number of channels in each of a backbone's `Features`."""

    low: int
    middle: int
    high: int


class Backbone(nn.Module):
    """The base class of backbones, which turn images into `Features`."""

    channels: Channels
    stride: int | None = None  # of the last map, if that need not be the spec's output stride
    crop: tuple[int, int] | None = None  # that it is trained on, once that is known
    first_conv = ""  # the key of the weight that reads the image, if other bands may adapt it

    def initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, Conv):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def max_pool() -> nn.MaxPool2d:
    return nn.MaxPool2d(3, stride=2, padding=1)


def stage_geometry(output_stride: int) -> list[tuple[int, int]]:
    """Stride and dilation of a ResNet's four stages. A dilated stage loses its stride."""
    last = {8: [(1, 2), (1, 4)], 16: [(2, 1), (1, 2)], 32: [(2, 1), (2, 1)]}
    return [(1, 1), (2, 1), *last[output_stride]]
