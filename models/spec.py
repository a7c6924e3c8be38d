"""What a model is: all that is needed to build it again around its weights."""

from dataclasses import dataclass

from leanseg import choices
from leanseg.errors import UserError
from leanseg.ops.abn.activation import check_activation

HEADS, BACKBONES = tuple(choices.HEADS), tuple(choices.BACKBONES)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's architecture, without the norm and memory options, which change no weight."""

    head: str = "deeplab"  # or smp:ARCH, or custom
    backbone: str = "resnet50"  # or timm:NAME
    classes: int
    output_stride: int = 16
    aux: bool = False
    bands: int = 3
    activation: str = "relu"
    activation_param: float = 0.01
    dropout: float = 0.1
    head_channels: int = 256
    pooling_size: int = 84  # of deeplab_mapillary's window in evaluation, in cells; 0 is global

    def __post_init__(self) -> None:
        if self.smp_arch is not None:
            check_choice("model.arch", self.smp_arch, choices.SMP_ARCHS)
            if self.timm_name is None:
                raise UserError(f"smp has no {self.backbone}: choose a ResNet, or backbone=timm")
        elif self.head != choices.CUSTOM:
            check_choice("model", self.head, tuple(choices.HEADS))
        if self.head != choices.CUSTOM and self.timm_name is None:
            check_choice("backbone", self.backbone, tuple(choices.BACKBONES))
        if self.aux and self.head not in choices.HEADS:
            raise UserError(f"{self.head} has no auxiliary head: use model.aux=false")
        check_choice("model.output_stride", self.output_stride, (8, 16, 32))
        smallest = {"classes": 1, "bands": 1, "head_channels": 1, "pooling_size": 0}
        for name, least in smallest.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise UserError(f"a model cannot have {name}={value!r}: use {least} or more")
        if not 0 <= self.dropout < 1:
            raise UserError(f"model.dropout={self.dropout} must be at least 0 and below 1")
        try:
            check_activation(self.activation, self.activation_param)
        except ValueError as error:
            raise UserError(str(error)) from None

    @property
    def title(self) -> str:
        if self.head == choices.CUSTOM:
            return "your own network"
        stride = "" if self.smp_arch else f", stride {self.output_stride}"
        return f"{self.head} on {self.backbone}{stride}"

    @property
    def smp_arch(self) -> str | None:
        source, _, arch = self.head.partition(":")
        return arch if source == choices.SMP else None

    @property
    def timm_name(self) -> str | None:
        """The backbone's name in timm, if timm makes it. Under smp, it makes the ResNets too."""
        source, _, name = self.backbone.partition(":")
        if self.smp_arch is not None and self.backbone in choices.DESIGNS:
            return choices.DESIGNS[self.backbone].imagenet
        return name if source == choices.TIMM else None


def check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is unknown: choose one of {', '.join(map(str, choices))}")
