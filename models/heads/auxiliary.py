"""The auxiliary head, which only training uses."""

from torch import Tensor

from leanseg.models.backbones.base import Features
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.recompute.runner import PLAIN, Runner


class AuxiliaryHead(Head):
    """As torchvision's: a 3×3 convolution, dropout, and a classifier, on the middle features."""

    def __init__(self, inputs: int, *, classes: int, dropout: float, norms: Norms) -> None:
        super().__init__()
        self.dropout = dropout
        self.refine = ConvNorm(Conv(inputs, inputs // 4, 3), norms)
        self.add_classifier(inputs // 4, classes)

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = run.conv_norm(self.refine.conv, self.refine.bn, features.middle)
        x = run.dropout(x, self.dropout, self.training, channels=self.drops_channels)
        return run.conv(self.classifier, x)
