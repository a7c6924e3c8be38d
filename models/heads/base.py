"""What the heads share."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.layers import Conv


class Head(nn.Module):
    """Calling it on a backbone's `Features` gives logits."""

    classifier: Conv
    dropout: float
    reads_low = False  # the backbone's features at stride 4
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


def classifiers(model: nn.Module) -> list[Conv]:
    """Of the head and the auxiliary head. A network from elsewhere has none that is known."""
    return [child.classifier for child in model.children() if isinstance(child, Head)]
