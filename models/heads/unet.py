"""A U-Net decoder that gives logits for every pixel, on any backbone."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.spec import ModelSpec
from leanseg.ops.upsample import upsample

FULL_WIDTH = 16  # the channels at full resolution


class Join(nn.Module):
    """Adds a coarser map to a skip connection, and refines the sum with a 3×3 convolution.

    The coarser map is narrowed before it is upsampled, which gives the same for less arithmetic.
    """

    def __init__(self, coarse: int, width: int, norms: Norms) -> None:
        super().__init__()
        self.narrow, self.bn = Conv(coarse, width, 1), norms(width)
        self.refine = ConvNorm(Conv(width, width, 3), norms)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        y: Tensor = self.refine(self.bn(_added(skip, self.narrow(x))))
        return y


class UNet(Head):
    """Joins the backbone's maps, from coarse to fine, to details that it draws from the image.

    It makes those details itself, since a transformer has no fine maps. The classifier reads
    every level, a slice of its weight each: through the narrow last one alone, a short run would
    not learn rare classes.
    """

    reads_low = reads_middle = reads_images = True

    def __init__(self, spec: ModelSpec, backbone: Backbone, norms: Norms) -> None:
        super().__init__()
        self.dropout = spec.dropout
        deep, eighth, quarter, half = (max(1, spec.head_channels * n // 8) for n in (4, 3, 2, 1))
        widths = spec.bands, half, quarter, eighth
        self.details = nn.ModuleList(
            nn.Sequential(
                ConvNorm(Conv(inputs, width, 3, stride=2), norms),
                ConvNorm(Conv(width, width, 3), norms),
            )
            for inputs, width in pairwise(widths)
        )
        self.low = Conv(backbone.channels.low, quarter, 1)
        self.middle = Conv(backbone.channels.middle, deep, 1)
        chain = backbone.channels.high, deep, eighth, quarter, half
        self.joins = nn.ModuleList(Join(a, b, norms) for a, b in pairwise(chain))
        self.pixels = nn.ConvTranspose2d(half, FULL_WIDTH, 4, 2, 1, bias=False)
        self.bn = norms(FULL_WIDTH)
        self.level_widths = [*chain[1:], FULL_WIDTH]
        self.add_classifier(sum(self.level_widths), spec.classes)

    def forward(self, features: Features, images: Tensor) -> Tensor:
        skips = [images]
        for detail in self.details:
            skips.append(detail(skips[-1]))
        skips[2] = _added(skips[2], self.low(features.low))
        skips.append(self.middle(features.middle))
        x = self.drop(features.high)
        *weights, last = self.classifier.weight.split(self.level_widths, 1)
        logits = None
        for join, weight in zip(self.joins, weights, strict=True):
            own = F.conv2d(x := join(x, skips.pop()), weight)
            logits = own if logits is None else _added(own, logits)
        assert logits is not None
        own = F.conv2d(self.bn(self.pixels(x)), last, self.classifier.bias)
        height, width = images.shape[2:]
        return _added(own, logits)[:, :, :height, :width]


def _added(fine: Tensor, coarse: Tensor) -> Tensor:
    # CUDA's autocast upsamples in float32.
    return fine + upsample(coarse, fine.shape[2:]).to(fine.dtype)
