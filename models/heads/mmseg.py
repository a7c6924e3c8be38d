"""mmsegmentation's form of the DeepLabV3 head."""

from torch import Tensor

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.base import Head
from leanseg.models.layers import Norms
from leanseg.models.spec import ModelSpec


class MmsegHead(Head):
    """A DeepLabV3 head that joins its branches by one 3×3 convolution, not a 1×1 and a 3×3."""

    drops_channels = True

    def __init__(self, spec: ModelSpec, backbone: Backbone, norms: Norms) -> None:
        super().__init__()
        self.aspp, self.dropout = ASPP(spec, backbone, norms, project_size=3), spec.dropout
        self.add_classifier(spec.head_channels, spec.classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(self.drop(self.aspp(features.high)))
