"""Builds the training steps that the benchmarks compare: stock, leanseg and those between."""

import argparse
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from leanseg.config.schema import LossConfig, OptimConfig, TrainConfig
from leanseg.data.source import IMAGENET_MEAN, IMAGENET_STD
from leanseg.engine.device import DTYPES
from leanseg.engine.memory.estimate.estimator import Estimator
from leanseg.engine.memory.estimate.shapes import META
from leanseg.engine.normalise import Normalise
from leanseg.engine.training.objective import Objective
from leanseg.engine.training.step import TrainStep
from leanseg.models.backbones.base import Features
from leanseg.models.backbones.preactivation import WideResNet38
from leanseg.models.backbones.resnet import ResNet
from leanseg.models.build import build_model
from leanseg.models.pretrained import load_pretrained
from leanseg.models.segmenter import Model, Segmenter
from leanseg.models.spec import BACKBONES, HEADS, ModelSpec


class Rival(NamedTuple):
    """The ways of saving memory or time that a step uses. The defaults are stock PyTorch."""

    norm: str = "standard"
    fused: bool = False
    lean: bool = False
    recompute: str = "none"
    compiled: bool = False
    checkpointed: bool = False
    budget: float = 1.0  # the compiler's activation_memory_budget


RIVALS = {
    "stock": Rival(),
    "compiled": Rival(compiled=True),
    "compiled_0.5": Rival(compiled=True, budget=0.5),
    "compiled_0.2": Rival(compiled=True, budget=0.2),
    "checkpoint": Rival(checkpointed=True),
    "twin_checkpoint": Rival(fused=True, lean=True, checkpointed=True),
    "twin": Rival(fused=True, lean=True),
    "twin_light": Rival(fused=True, lean=True, recompute="light"),
    "twin_max": Rival(fused=True, lean=True, recompute="max"),
    "layer": Rival("inplace"),
    "layer_loss": Rival("inplace", fused=True),
    "inplace": Rival("inplace", fused=True, lean=True),
    "inplace_compiled": Rival("inplace", fused=True, lean=True, compiled=True),
    "light": Rival("inplace", fused=True, lean=True, recompute="light"),
    "max": Rival("inplace", fused=True, lean=True, recompute="max"),
}


@dataclass(frozen=True)
class Setting:
    """The network and the precision, which all rivals of one comparison share."""

    model: str = "deeplab"
    backbone: str = "resnet50"
    classes: int = 19
    stride: int = 8
    precision: str = "fp32"
    pretrained: bool = False

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--model", help=f"{', '.join(HEADS)} or smp:ARCH", default=Setting.model
        )
        parser.add_argument(
            "--backbone", help=f"{', '.join(BACKBONES)} or timm:NAME", default=Setting.backbone
        )
        parser.add_argument("--classes", type=int, default=Setting.classes)
        parser.add_argument("--stride", type=int, choices=(8, 16), default=Setting.stride)
        parser.add_argument("--precision", choices=tuple(DTYPES), default=Setting.precision)
        parser.add_argument("--pretrained", action="store_true", help="start from ImageNet weights")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Setting":
        """Picks a setting's fields out of parsed flags, or out of a benchmark's results."""
        return cls(**{name: values[name] for name in asdict(cls())})

    @property
    def title(self) -> str:
        """Names what differs from DeepLabV3 at stride 8 in float32, from scratch."""
        parts = {
            self.backbone.replace("resnet", "ResNet-"): True,
            f"{self.classes} classes": True,
            self.model.replace("deeplab_plus", "V3+"): self.model != Setting.model,
            f"stride {self.stride}": self.stride != Setting.stride,
            "pretrained": self.pretrained,
            self.precision: self.precision != Setting.precision,
        }
        return ", ".join(part for part, differs in parts.items() if differs)


def build_step(setting: Setting, rival: Rival, device: torch.device) -> TrainStep:
    """Builds a rival's training step. All rivals get the same weights, and SGD with momentum."""
    torch.manual_seed(0)
    with META if device == META else torch.device("cpu"):
        model = _build_model(setting, rival)
    if setting.pretrained and device != META:
        load_pretrained(model, True)
    if rival.checkpointed and model.is_external:
        features: Any = model.backbone.timm if isinstance(model, Segmenter) else model.timm
        getattr(features, "model", features).set_grad_checkpointing()
    model.to(device).train()
    step = TrainStep(
        TrainConfig(precision=setting.precision),
        OptimConfig("sgd", lr=1e-3, head_multiplier=1, weight_decay=0),
        model,
        Objective(LossConfig(fused=rival.fused), setting.classes),
        Normalise(IMAGENET_MEAN, IMAGENET_STD),
    )
    if rival.compiled:
        backend = partial(_inductor, rival.budget)  # its own, or the rivals would share one graph
        step.network = torch.compile(model, backend=backend)
        if not rival.fused:
            step.objective.compile(backend=backend)
    if rival.checkpointed and not model.is_external:
        vars(model.backbone)["forward"] = partial(_checkpointed_forward, model.backbone, step)
    return step


def _inductor(budget: float, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    with config.patch(activation_memory_budget=budget):
        return compile_fx(graph, inputs)


def build_estimator(setting: Setting, rival: Rival, target: str) -> Estimator:
    return Estimator(build_step(setting, rival, META), target)


def _build_model(setting: Setting, rival: Rival) -> Model:
    spec = ModelSpec(
        head=setting.model,
        backbone=setting.backbone,
        classes=setting.classes,
        output_stride=setting.stride,
    )
    return build_model(spec, norm=rival.norm, lean=rival.lean, recompute=rival.recompute)


def _checkpointed_forward(backbone: nn.Module, step: TrainStep, x: Tensor) -> Features:
    """Runs the backbone as a PyTorch user would checkpoint it: every few blocks."""
    children = list(backbone.children())  # in the order in which they run
    stem_end = 3 if isinstance(backbone, ResNet) else 1
    low_end = stem_end + (3 if isinstance(backbone, WideResNet38) else 1)  # V3+ reads this map
    early, late = _blocks(children[stem_end:low_end]), _blocks(children[low_end:])
    # 2 and 4: the best of 2 to 5 for ResNet-50 and 101
    length = math.isqrt((1 + len(early) + len(late)) // 2)

    def contexts() -> Any:  # checkpoint restores torch's autocast, but not an estimate's
        return nullcontext(), step.autocast()

    def run(layers: list[nn.Module], x: Tensor) -> Any:
        return checkpoint(nn.Sequential(*layers), x, use_reentrant=False, context_fn=contexts)

    low = x = run(early, run(children[:stem_end], x))
    for start in range(0, len(late), length):
        x = run(late[start : start + length], x)
    return Features(low, x, x)  # no rival has an auxiliary head to read the middle


def _blocks(parts: list[nn.Module]) -> list[nn.Module]:
    """Lists the parts, with each stage replaced by its blocks."""
    stages = (part if isinstance(part, nn.Sequential) else [part] for part in parts)
    return [block for stage in stages for block in stage]
