"""A real backbone, with ResNet-18's keys, half its blocks and few channels."""

from torch import nn

from leanseg.choices import DESIGNS
from leanseg.models.backbones.base import Channels, stage_geometry
from leanseg.models.backbones.resnet import Block, ResNet
from leanseg.models.layers import Conv

WIDTHS = (64, 64, 128, 256)


class ThinResNet(ResNet):
    def __init__(self, *, output_stride, bands, norms):
        stem_only = DESIGNS["resnet18"]._replace(depths=(1, 0, 0, 0))
        super().__init__(stem_only, output_stride=output_stride, bands=bands, norms=norms)
        inputs, earlier_dilation = 64, 1
        stages = zip(WIDTHS, stage_geometry(output_stride), strict=True)
        for number, (width, (stride, dilation)) in enumerate(stages, 1):
            first = Conv(inputs, width, 3, stride=stride, dilation=earlier_dilation)
            block = Block([first, Conv(width, width, 3, dilation=dilation)], norms)
            self.add_module(f"layer{number}", nn.Sequential(block))
            inputs, earlier_dilation = width, dilation
        self.channels = Channels(WIDTHS[0], WIDTHS[2], WIDTHS[3])
        self.initialise()
