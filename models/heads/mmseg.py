"""mmsegmentation's form of the DeepLabV3 head."""

from torch import Tensor

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.base import Head
from leanseg.models.layers import Norms
from leanseg.models.spec import ModelSpec


class MmsegHead(Head):
    """One 3×3 convolution joins the branches, where torchvision's has a 1×1 and then a 3×3."""

    drops_channels = True

    def __init__(self, aspp: ASPP, *, channels: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.aspp, self.dropout = aspp, dropout
        self.add_classifier(channels, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(self.drop(self.aspp(features.high)))


def mmseg(spec: ModelSpec, backbone: Backbone, norms: Norms) -> Head:
    channels = spec.head_channels
    aspp = ASPP(
        backbone.channels.high,
        channels,
        backbone.stride or spec.output_stride,
        norms,
        project_size=3,
    )
    return MmsegHead(aspp, channels=channels, classes=spec.classes, dropout=spec.dropout)
