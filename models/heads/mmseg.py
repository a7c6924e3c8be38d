"""mmsegmentation's form of the DeepLabV3 head."""

from torch import Tensor

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.base import Head
from leanseg.models.layers import Norms
from leanseg.models.recompute.runner import PLAIN, Runner
from leanseg.models.spec import ModelSpec


class MmsegHead(Head):
    """One 3×3 convolution joins the branches, where torchvision's has a 1×1 and then a 3×3."""

    drops_channels = True

    def __init__(self, aspp: ASPP, *, channels: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.aspp, self.dropout, self.peak = aspp, dropout, aspp.peak
        self.add_classifier(channels, classes)

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = self.aspp(features.high, run)
        x = run.dropout(x, self.dropout, self.training, channels=self.drops_channels)
        return run.conv(self.classifier, x)


def mmseg(spec: ModelSpec, backbone: Backbone, norms: Norms) -> Head:
    channels = spec.head_channels
    aspp = ASPP(
        backbone.high.channels,
        channels,
        backbone.stride or spec.output_stride,
        norms,
        project_size=3,
    )
    return MmsegHead(aspp, channels=channels, classes=spec.classes, dropout=spec.dropout)
