"""The auxiliary head, which only training uses."""

from torch import Tensor

from leanseg.models.backbones.base import Features
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm, Norms


class AuxiliaryHead(Head):
    """As torchvision's: a 3×3 convolution, dropout, and a classifier, on the middle features."""

    def __init__(self, inputs: int, *, classes: int, dropout: float, norms: Norms) -> None:
        super().__init__()
        self.dropout = dropout
        self.refine = ConvNorm(Conv(inputs, inputs // 4, 3), norms)
        self.add_classifier(inputs // 4, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(self.drop(self.refine(features.middle)))
