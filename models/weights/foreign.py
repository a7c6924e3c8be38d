"""Other projects' state dicts, in the keys and the conventions of a `Segmenter`."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from leanseg.errors import UserError

State = dict[str, Tensor]

AUTHORS_REPOSITORY = "https://github.com/mapillary/inplace_abn"
AUTHORS_IMAGENET_MD5 = {
    "wide_resnet38": "1c085ab70b789cc1d6c1594f7a761007",
    "resnext101": "3b7a221cbc076410eb12c8dd361b7e4e",
    "resnext152": "2c8d572587961ed74611d534c5b2e9ce",
}
AUTHORS_STANDARD_BN_MD5 = "448438885986d14db5e870b95f814f91"  # their other ResNeXt-101
AUTHORS_VISTAS_MD5 = "913f78486a34aa1577a7cd295e8a33bb"
_AUTHORS_EPS = 1e-5

_VISTAS_PREFIXES = {"body.": "backbone.", "head.": "head.", "cls.": "head.classifier."}
_RESNET_LAYERS = {"convs.": "", "proj_conv.": "downsample.0.", "proj_bn.": "downsample.1."}
_TORCHVISION_PREFIXES = {
    "backbone.": "backbone.",
    **{
        f"classifier.0.convs.{branch}.{index}.": f"head.aspp.branches.{branch}.{name}."
        for branch in range(4)
        for index, name in enumerate(("conv", "bn"))
    },
    "classifier.0.convs.4.1.": "head.aspp.pooling.conv.",
    "classifier.0.convs.4.2.": "head.aspp.pooling.bn.",
    "classifier.0.project.0.": "head.aspp.project.conv.",
    "classifier.0.project.1.": "head.aspp.project.bn.",
    "classifier.1.": "head.refine.conv.",
    "classifier.2.": "head.refine.bn.",
    "classifier.4.": "head.classifier.",
    "aux_classifier.0.": "aux_head.refine.conv.",
    "aux_classifier.1.": "aux_head.refine.bn.",
    "aux_classifier.4.": "aux_head.classifier.",
}


class Imported(NamedTuple):
    state: State
    origin: str
    activation: str | None  # that the weights were trained with, if the format tells


def translate(state: State, path: Path) -> Imported:
    if "classifier.0.convs.0.0.weight" in state:
        return Imported(_renamed(state, _TORCHVISION_PREFIXES), "torchvision's DeepLabV3", "relu")
    if "head.classifier.weight" in state:
        return Imported(state, "a leanseg model", None)
    if "body.mod1.conv1.weight" in state:
        return _from_authors(_renamed(state, _VISTAS_PREFIXES), path)
    if "mod1.conv1.weight" in state:
        return _from_authors(_as_backbone(state, "classifier."), path)
    if "layer1.0.conv1.weight" in state:
        return Imported(_as_backbone(state, "fc."), "a timm or torchvision ResNet", "relu")
    if "blocks.0.ls1.gamma" in state:
        return Imported(_as_backbone(state, "mask_token"), "DINOv2", None)
    raise UserError(
        f"{path} holds weights of an unknown kind (its first key is {next(iter(state))!r}). Give a "
        "leanseg model, torchvision's DeepLabV3, a timm or torchvision ResNet, DINOv2, or a "
        f"checkpoint from {AUTHORS_REPOSITORY}"
    )


def md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _as_backbone(state: State, unused: str) -> State:
    return {f"backbone.{k}": v for k, v in state.items() if not k.startswith(unused)}


def _renamed(state: State, prefixes: dict[str, str]) -> State:
    renamed = {}
    for key, value in state.items():
        old = next((old for old in prefixes if key.startswith(old)), None)
        renamed[key if old is None else prefixes[old] + key.removeprefix(old)] = value
    return renamed


def _from_authors(state: State, path: Path) -> Imported:
    """Imports the paper's weights. Its in-place layers scale by |γ| + ε, and ours by γ.

    Their files do not say which layer made them. One published file used standard BN. None of them
    counts batches, so a file that does is taken for standard BN's too.
    """
    if "backbone.tra2.conv.weight" in state:
        raise UserError(
            f"{path} holds a DenseNet in the paper's format, which leanseg cannot load. Use the "
            "authors' file of a ResNet, a ResNeXt or WideResNet-38"
        )
    if "backbone.mod2.block1.convs.bn1.weight" in state:  # a pre-activation block has bn1 outside
        state = {_resnet_key(key): value for key, value in state.items()}
    counts_batches = any(key.endswith("num_batches_tracked") for key in state)
    if counts_batches or md5_of(path) == AUTHORS_STANDARD_BN_MD5:
        return Imported(state, "the paper's format, standard BN, scales as they are", "leaky_relu")
    norms = [key.removesuffix("running_var") for key in state if key.endswith(".running_var")]
    scales = {key: state[key].abs() + _AUTHORS_EPS for n in norms if (key := f"{n}weight") in state}
    origin = "the paper's format, each norm's weight replaced by |weight| + eps"
    return Imported(state | scales, origin, "leaky_relu")


def _resnet_key(key: str) -> str:
    """Renames a key of the authors' ResNets, which are torchvision's under other names."""
    found = re.fullmatch(r"backbone\.mod(\d+)\.block(\d+)\.(\w+\.)(.+)", key)
    if found is None:
        return key.replace("backbone.mod1.", "backbone.")
    stage, block, layer, rest = found.groups()
    layer = _RESNET_LAYERS.get(layer, layer)
    return f"backbone.layer{int(stage) - 1}.{int(block) - 1}.{layer}{rest}"
