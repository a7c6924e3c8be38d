"""Every name that a user can choose. The schema, `--help` and the errors all read these dicts.

An entry names its code and does not import it, so that `--help` and `leanseg check` start quickly.
"""

import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple


class Choice:
    """A function or class that is imported when it is called. It gets `first` before the rest."""

    def __init__(self, target: str, *first: Any) -> None:
        self.target, self.first = target, first

    def load(self) -> Any:
        return pkgutil.resolve_name(f"leanseg.{self.target}")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.load()(*self.first, *arguments, **options)


class Design(NamedTuple):
    """The shape of one ResNet, and the name of its ImageNet weights."""

    depths: tuple[int, int, int, int]
    width: int | None  # inside the first stage's bottlenecks; None for basic blocks
    imagenet: str  # timm's name for the default weights
    groups: int = 1
    deep_stem: bool = False  # three 3×3 convolutions for the 7×7


DESIGNS = {
    "resnet18": Design((2, 2, 2, 2), None, "resnet18.a1_in1k"),
    "resnet34": Design((3, 4, 6, 3), None, "resnet34.a1_in1k"),
    "resnet50": Design((3, 4, 6, 3), 64, "resnet50.a1_in1k"),
    "resnet101": Design((3, 4, 23, 3), 64, "resnet101.a1_in1k"),
    "resnet152": Design((3, 8, 36, 3), 64, "resnet152.a1_in1k"),
    "resnet50c": Design((3, 4, 6, 3), 64, "resnet50c.gluon_in1k", deep_stem=True),
    "resnet101c": Design((3, 4, 23, 3), 64, "resnet101c.gluon_in1k", deep_stem=True),
    "resnext50_32x4d": Design((3, 4, 6, 3), 128, "resnext50_32x4d.a1_in1k", groups=32),
    "resnext101_32x8d": Design((3, 4, 23, 3), 256, "resnext101_32x8d.tv2_in1k", groups=32),
    "resnext101_64x4d": Design((3, 4, 23, 3), 256, "resnext101_64x4d.tv_in1k", groups=64),
    "wide_resnet50_2": Design((3, 4, 6, 3), 128, "wide_resnet50_2.tv2_in1k"),
    "wide_resnet101_2": Design((3, 4, 23, 3), 128, "wide_resnet101_2.tv2_in1k"),
}


class Transformer(NamedTuple):
    """A size of DINOv2."""

    width: int
    weights: str  # timm's name for them


DINOV2 = {
    "dinov2_small": Transformer(384, "vit_small_patch14_dinov2.lvd142m"),
    "dinov2_base": Transformer(768, "vit_base_patch14_dinov2.lvd142m"),
}
RESNEXT_DEPTHS = {"resnext101": (3, 4, 23, 3), "resnext152": (3, 8, 36, 3)}
BACKBONES = {  # (*, output_stride, bands, norms) -> Backbone
    **{name: Choice("models.backbones.resnet:resnet", name) for name in DESIGNS},
    **{name: Choice("models.backbones.dinov2:DINOv2", name) for name in DINOV2},
    "wide_resnet38": Choice("models.backbones.preactivation:WideResNet38"),
    **{name: Choice("models.backbones.preactivation:resnext", name) for name in RESNEXT_DEPTHS},
}
HEADS = {  # (spec, backbone, norms) -> Head
    "deeplab": Choice("models.heads.deeplab:DeepLabV3"),
    "deeplab_plus": Choice("models.heads.deeplab:DeepLabV3Plus"),
    "unet": Choice("models.heads.unet:UNet"),
    "deeplab_mapillary": Choice("models.heads.mapillary:MapillaryHead"),
    "deeplab_mmseg": Choice("models.heads.mmseg:MmsegHead"),
}
# Networks from elsewhere. A spec names them as timm:NAME and smp:ARCH.
TIMM, SMP, CUSTOM = "timm", "smp", "custom"
SMP_ARCHS = (
    *("Unet", "UnetPlusPlus", "MAnet", "Linknet", "FPN", "PSPNet", "PAN"),
    *("DeepLabV3", "DeepLabV3Plus", "UPerNet", "Segformer", "DPT"),
)
NORMS = {
    "inplace": Choice("ops.modules:InPlaceABN"),
    "inplace_sync": Choice("ops.modules:InPlaceABNSync"),
    "standard": Choice("ops.modules:ABN"),
    "standard_sync": Choice("ops.modules:ABNSync"),
}
RECOMPUTE = ("none", "light", "max")  # each saves more than the one before
OPTIMISERS = {  # (parameter groups, the optim config) -> a fused optimiser with its state
    "adamw": Choice("engine.training.optimiser:adamw"),
    "sgd": Choice("engine.training.optimiser:sgd"),
}
# (the share of the run that is done, optim.power) -> the share of the peak learning rate
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "poly": lambda progress, power: (1 - progress) ** power,
    "cosine": lambda progress, _: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda *_: 1.0,
}
FORMATS = {  # of an annotation tool's export; see data/custom/export.py
    "masks": Choice("data.custom.formats.mask_files:detect"),
    "coco": Choice("data.custom.formats.coco:detect"),
    "labelme": Choice("data.custom.formats.labelme:detect"),
    "yolo": Choice("data.custom.formats.yolo:detect"),
    "label_studio": Choice("data.custom.formats.label_studio:detect"),
    "vector": Choice("data.custom.formats.vector:detect"),
}


class Benchmark(NamedTuple):
    """A public data set. Its classes and size let `fit` plan before it is downloaded."""

    open: Choice  # (root, the value of `key`) -> DataSet
    key: str | None  # under `data`, which this data set alone reads
    classes: int
    size: tuple[int, int]  # of the largest image that validation takes in one piece


def _official(name: str, key: str | None, classes: int, size: tuple[int, int]) -> Benchmark:
    return Benchmark(Choice(f"data.official.{name}:open_{name}"), key, classes, size)


DATA_SETS = {
    "demo": None,  # generated
    "camvid": _official("camvid", "val_split", 11, (360, 480)),
    "cityscapes": _official("cityscapes", "coarse", 19, (1024, 2048)),
    "voc": _official("voc", "sbd", 21, (500, 500)),
    "ade20k": _official("ade20k", None, 150, (2048, 2048)),
    "coco_stuff": _official("coco_stuff", "things", 92, (640, 640)),
    "vistas": _official("vistas", "longer_side", 65, (2048, 2048)),
    "custom": None,  # an export in one of the FORMATS
}
