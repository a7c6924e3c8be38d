"""Any timm network that gives feature maps, under leanseg's heads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Channels, Features
from leanseg.models.external.margins import align_features, margins_in
from leanseg.models.external.marks import store_padding_in_weights
from leanseg.models.external.patches import Padding, find_padding
from leanseg.models.external.sizes import find_intake
from leanseg.models.external.timm_models import Make, first_that_builds, published
from leanseg.models.layers import Norms, apply_norm
from leanseg.models.segmenter import Logits, Segmenter


class _Taps(nn.Module):
    """Returns only the maps that a head reads, so that the others are freed."""

    def __init__(self, timm: nn.Module) -> None:
        super().__init__()
        self.timm = timm
        self.wanted: list[int] = []
        self.is_nhwc = getattr(timm, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.timm(images)
        return [maps[i].permute(0, 3, 1, 2) if self.is_nhwc else maps[i] for i in self.wanted]


class TimmBackbone(Backbone):
    def __init__(self, name: str, *, output_stride: int, bands: int) -> None:
        from timm import create_model  # slow to import

        super().__init__()
        make = partial(create_model, name, features_only=True, in_chans=bands)
        dilations = ({"output_stride": stride} for stride in (8, 16) if stride >= output_stride)
        timm, options = first_that_builds(make, name, *dilations, {})
        self.make_timm: Make = partial(make, **options)
        align_features(timm, bands)
        self.taps = _Taps(timm)
        info: Any = timm.feature_info
        strides, channels = info.reduction(), info.channels()
        last = len(strides) - 1
        low = max((i for i, stride in enumerate(strides) if stride <= 4), default=0)
        self._indices = low, max(last - 1, 0), last
        self.channels = Channels(*(channels[i] for i in self._indices))
        self.taps.wanted = sorted(set(self._indices))
        window = published(name).input_size[1:]
        # It pads or tiles the images, if the network takes only some sizes.
        self.intake = find_intake(self.taps, self.taps, bands, name, window)
        self.stride = self._measured_stride(bands, window)
        is_padded = self.intake.multiple != (1, 1) or margins_in(timm)
        self.wanted_padding = None if is_padded else find_padding(self.taps, self.taps, bands)
        first = (n for n, m in self.named_modules() if getattr(m, "in_channels", None) == bands)
        self.first_conv = f"{next(first, '')}.weight"

    @torch.no_grad()
    def _measured_stride(self, bands: int, size: tuple[int, int]) -> int:
        """Measures the stride, since several families ignore `output_stride` or misreport it."""
        device = next(self.parameters()).device

        def rows(height: int, width: int) -> int:
            return self.forward(torch.zeros(1, bands, height, width, device=device)).high.shape[2]

        if self.intake.windows:
            return round(size[0] / rows(*size))
        return round(256 / max(1, rows(384, 128) - rows(128, 128)))  # a lost border cancels

    @property
    def timm(self) -> nn.Module:
        return self.taps.timm

    def prepare(self, norms: Norms, *, low: bool, middle: bool) -> None:
        """Applies the choice of norm, and selects the maps that the heads read besides the last."""
        reads = zip(self._indices, (low, middle, True), strict=True)
        self.taps.wanted = sorted({index for index, is_read in reads if is_read})
        apply_norm(self.taps, norms.layer)

    def forward(self, x: Tensor) -> Features:
        maps = [m.contiguous(memory_format=torch.channels_last) for m in self.intake(self.taps, x)]
        by_index = dict(zip(self.taps.wanted, maps, strict=True))
        return Features(*(by_index.get(index, maps[-1]) for index in self._indices))


class TimmSegmenter(Segmenter):
    is_external = True
    backbone: TimmBackbone
    padding: Padding | None = None

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self.padding = self.backbone.wanted_padding  # around the head too, which joins the maps
        store_padding_in_weights(self)

    def logits(self, images: Tensor) -> Logits:
        return self.padding(super().logits, images) if self.padding else super().logits(images)
