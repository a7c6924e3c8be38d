"""Stock bilinear upsampling, at any size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.runtime.torch_private import in_export

# In torch 2.11, CUDA refuses a channels_last result of this many elements.
TOO_MANY = 2**31 - 1


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    """Upsamples bilinearly, in pieces if the result is too large for one call."""
    batch, channels = x.shape[:2]
    exporting = in_export()  # comparing sizes would put a bound on them
    if exporting or batch * channels * size[0] * size[1] < TOO_MANY or batch * channels == 1:
        whole: Tensor = F.interpolate(x, size, mode="bilinear", align_corners=False)
        return whole
    axis = 0 if batch > 1 else 1
    return torch.cat([upsample(half, size) for half in x.chunk(2, axis)], axis)
