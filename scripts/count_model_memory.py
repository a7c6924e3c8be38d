"""Activation memory and arithmetic of each recompute mode against stock, from shapes alone.

`python -m scripts.count_model_memory` prints the table in docs/models.md.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.engine.memory import PeakMemory
from leanseg.models.build import build_model
from leanseg.models.layers import Conv
from leanseg.models.plan import RECOMPUTE
from leanseg.models.segmenter import Segmenter
from leanseg.models.spec import ModelSpec
from leanseg.ops.loss import upsample_cross_entropy

BATCH, SIDE = 8, 512
META = torch.device("meta")
SPECS = [
    ModelSpec(backbone="resnet50", classes=19, output_stride=8),
    ModelSpec(backbone="resnet101", classes=19, output_stride=8),
    ModelSpec(backbone="resnet50", classes=150, output_stride=8),
    ModelSpec(head="deeplab_plus", backbone="resnet18", classes=19),
    ModelSpec(head="deeplab_plus", backbone="resnet50", classes=19),
    ModelSpec(head="deeplab_mapillary", backbone="resnext101", classes=19, output_stride=8),
    ModelSpec(head="deeplab_mapillary", backbone="wide_resnet38", classes=19, output_stride=8),
]


class Cost(NamedTuple):
    memory: float
    arithmetic: float


def count(model: Segmenter) -> Cost:
    """The peak without weights and their gradients, and the convolutions' multiplications."""
    products = []

    def note(conv: Any, _: object, output: Tensor) -> None:
        passes = 3 if torch.is_grad_enabled() else 1  # a rebuilt output has no gradients of its own
        products.append(passes * output.numel() * conv.weight[0].numel())
        # A meta convolution forgets channels_last, which would cost copies that no device makes.
        _, channels, height, width = output.shape
        strides = channels * height * width, 1, channels * width, channels
        output.data = output.data.as_strided(output.shape, strides)

    hooks = [m.register_forward_hook(note) for m in model.modules() if isinstance(m, Conv)]
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    with PeakMemory(META) as meter:
        images = torch.empty(BATCH, SIDE, SIDE, 3, device=META).permute(0, 3, 1, 2)
        masks = torch.empty(BATCH, SIDE, SIDE, dtype=torch.uint8, device=META)
        loss = upsample_cross_entropy if model.lean else stock_loss
        torch.stack(
            [loss(part, masks) for part in model(images) if part is not None]
        ).sum().backward()
    for hook in hooks:
        hook.remove()
    return Cost(meter.added_bytes, sum(products))


def stock_loss(logits: Tensor, masks: Tensor) -> Tensor:
    return F.cross_entropy(F.interpolate(logits, masks.shape[1:], mode="bilinear"), masks.long())


def count_modes(spec: ModelSpec, norm: str, modes: Iterable[str]) -> dict[str, Cost]:
    """As ratios to stock."""
    with META:
        stock_model = build_model(spec, norm="standard", lean=False)
        model = build_model(spec, norm=norm)
    stock, ratios = count(stock_model), {}
    for mode in modes:
        model.recompute = mode
        ratios[mode] = Cost(
            *(ours / theirs for ours, theirs in zip(count(model), stock, strict=True))
        )
    return ratios


def main() -> None:
    print(f"| Head | Backbone | Stride | Classes | Norm | {' | '.join(RECOMPUTE)} |")
    print("|---" * (5 + len(RECOMPUTE)) + "|")
    for spec in SPECS:
        for norm in ("inplace", "standard"):
            costs = count_modes(spec, norm, RECOMPUTE).values()
            cells = [f"{cost.memory:.3f} ({cost.arithmetic - 1:+.0%})" for cost in costs]
            row = spec.head, spec.backbone, spec.output_stride, spec.classes, norm, *cells
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
