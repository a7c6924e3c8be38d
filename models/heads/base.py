"""What the heads share, and the auxiliary head that any of them may have in training."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbones.base import Features
from leanseg.models.layers import Conv, ConvNorm, Norms


class Head(nn.Module):
    """The base class of heads, which turn a backbone's `Features` into logits."""

    classifier: Conv
    dropout: float
    reads_low = reads_middle = False  # which of the backbone's maps it reads besides the last
    reads_images = False  # as a second argument
    drops_channels = False  # dropout takes whole channels, here and in the auxiliary head

    def add_classifier(self, channels: int, classes: int) -> None:
        self.classifier = Conv(channels, classes, 1, bias=True)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(cast(Tensor, self.classifier.bias))

    def drop(self, x: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return x
        return (F.dropout2d if self.drops_channels else F.dropout)(x, self.dropout)

    def classify(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.classifier(x))


class AuxiliaryHead(Head):
    """torchvision's auxiliary head: a 3×3 convolution, dropout and a classifier."""

    def __init__(self, inputs: int, *, classes: int, dropout: float, norms: Norms) -> None:
        super().__init__()
        self.dropout = dropout
        self.refine = ConvNorm(Conv(inputs, inputs // 4, 3), norms)
        self.add_classifier(inputs // 4, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(self.drop(self.refine(features.middle)))


def classifiers(model: nn.Module) -> list[Conv]:
    """Lists the last layers of a model's heads. An external network has none that is known."""
    return [child.classifier for child in model.children() if isinstance(child, Head)]
