"""Turns pixels as they are loaded into a model's input, on the model's device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """N×H×W×bands of any type -> N×bands×H×W, float32, channels_last."""
        pixels = images.to(torch.float32, copy=True)
        return pixels.sub_(self.mean).div_(self.std).permute(0, 3, 1, 2)
