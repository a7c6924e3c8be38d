"""DINOv2's vision transformer, with timm's state-dict keys, for images of any size."""

from collections import OrderedDict
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.choices import DINOV2
from leanseg.models.backbones.base import Backbone, Channels, Features
from leanseg.models.layers import Norms
from leanseg.ops.attention import attention

PATCH, GRID = 14, 37  # in pretraining: the pixels of a patch's side, and the patches of an image's
DEPTH, HEAD_WIDTH, EPS = 12, 64, 1e-6


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        heads = self.qkv(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        return self.proj(attention(*heads.unbind()).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Attention and an MLP, each scaled by channel and added to its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, EPS), Attention(width)
        self.norm2 = nn.LayerNorm(width, EPS)
        wide = 4 * width
        layers = OrderedDict(fc1=nn.Linear(width, wide), act=nn.GELU(), fc2=nn.Linear(wide, width))
        self.mlp = nn.Sequential(layers)
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.full((width,), 0.1)}) for _ in "12")

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(x, self.attn(self.norm1(x)), self.ls1["gamma"])
        return torch.addcmul(x, self.mlp(self.norm2(x)), self.ls2["gamma"])


class DINOv2(Backbone):
    """Gives the maps after blocks 4, 8 and 12, all at the output stride.

    The image is resized so that one patch covers one cell. So the cells cover any image exactly.
    A larger image is cut into windows of about the training crop's size, which do not see each
    other. Attention then works as it did in training, and its time grows only with the area.
    """

    first_conv = "patch_embed.proj.weight"
    pos_embed: Tensor

    def __init__(self, name: str, *, output_stride: int, bands: int, norms: Norms) -> None:
        super().__init__()
        width, self.cell = DINOV2[name].width, output_stride
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        # It is not trained, so that it goes on suiting other sizes than the crop's.
        self.register_buffer("pos_embed", 0.02 * torch.randn(1, 1 + GRID**2, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(bands, width, PATCH, PATCH)})
        self.blocks = nn.ModuleList(Block(width) for _ in range(DEPTH))
        self.norm = nn.LayerNorm(width, EPS)
        self.channels = Channels(width, width, width)

    def forward(self, images: Tensor) -> Features:
        height, width = images.shape[2:]
        down, across = map(_windows_along, (height, width), self.crop) if self.crop else (1, 1)
        rows = (height - 1) // (down * self.cell) + 1  # of patches, in one window
        columns = (width - 1) // (across * self.cell) + 1
        size = down * rows * PATCH, across * columns * PATCH
        patches = self.patch_embed["proj"](F.interpolate(images, size, mode="bilinear"))
        patches = patches.unflatten(3, (across, columns)).unflatten(2, (down, rows))
        places = self.pos_embed[:, 1:].unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        places = F.interpolate(places, (rows, columns), mode="bicubic").permute(0, 2, 3, 1)
        x = (patches.permute(0, 2, 4, 3, 5, 1) + places).flatten(3, 4).flatten(0, 2)
        whole = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        x, maps = torch.cat([whole, x], 1), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if number % (DEPTH // 3) == 0:
                cells = self.norm(x[:, 1:]).unflatten(1, (rows, columns))
                cells = cells.unflatten(0, (-1, down, across)).transpose(2, 3)
                maps.append(cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2))
        return Features(*maps)


def _windows_along(side: int, crop: int) -> int:
    """The number of windows that brings their side nearest to the crop's."""
    return cast(int, torch.sym_max(1, (2 * side + crop) // (2 * crop)))
