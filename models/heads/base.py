"""What the heads share."""

from typing import cast

from torch import Tensor, nn

from leanseg.models.layers import Conv


class Head(nn.Module):
    classifier: Conv
    reads_low = False  # the backbone's features at stride 4, which recomputation must then hold
    drops_channels = False  # dropout takes whole channels, here and in the auxiliary head
    upsamples_in_float32 = False  # CUDA's autocast does so anyway; its memory estimate sets this
    peak: float  # roughly what its backward needs, in values for each pixel of the image

    def add_classifier(self, channels: int, classes: int) -> None:
        self.classifier = Conv(channels, classes, 1, bias=True)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(cast(Tensor, self.classifier.bias))


def classifiers(model: nn.Module) -> list[Conv]:
    """Of the head and the auxiliary head. A network from elsewhere has none that is known."""
    return [child.classifier for child in model.children() if isinstance(child, Head)]
