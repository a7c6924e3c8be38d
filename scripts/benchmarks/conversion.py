"""Measures the memory that `convert` saves on networks of torchvision, timm and smp.

    python -m scripts.benchmarks conversion [--only resnet50]

"Kept" is what a forward pass keeps for backward. It and the peak are ratios to stock's.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from torch import Tensor, nn

from leanseg.engine.memory import PeakMemory
from leanseg.ops import convert
from leanseg.ops.recompute.history import tensors_in
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row

NETWORKS: dict[str, Callable[[], nn.Module]] = {
    **{
        f"torchvision {name}": partial(torchvision.models.get_model, name)
        for name in ("resnet50", "resnext50_32x4d", "densenet121", "mobilenet_v3_large")
    },
    "torchvision deeplabv3_resnet50": partial(
        torchvision.models.get_model, "deeplabv3_resnet50", weights_backbone=None, aux_loss=True
    ),
    **{
        f"timm {name}": partial(timm.create_model, name)
        for name in (
            "resnet50d",
            "regnetx_004",
            "tf_efficientnet_b0",
            "hrnet_w18_small",
            "cs3darknet_m",
            "repvgg_a0",
        )
    },
    **{
        f"smp {head}, {encoder}": partial(smp.create_model, head, encoder, encoder_weights=None)
        for head, encoder in (
            ("Unet", "resnet18"),
            ("FPN", "tu-regnetx_002"),
            ("DeepLabV3Plus", "mobilenet_v2"),
        )
    },
}


BALLAST = 2**30  # bytes: more than a forward pass frees again. It is never written to


def loss_of(model: nn.Module, images: Tensor) -> Tensor:
    """Computes a loss that keeps nothing for backward."""
    return torch.stack([y.mean() for y in tensors_in(model(images))]).sum()


def kept_bytes(model: nn.Module, images: Tensor) -> int:
    """Measures what a forward pass keeps for backward, once an earlier pass has made a plan."""
    loss_of(model, images).backward()
    with PeakMemory(images.device) as memory:
        loss = loss_of(model, images)
        images.new_empty(BALLAST, dtype=torch.uint8)  # puts the peak at this moment
    del loss
    return memory.added_bytes - BALLAST


def gradient_error(stock: nn.Module, converted: nn.Module) -> float:
    """Returns the norm of the difference of all gradients, relative to the norm of stock's."""
    expected, actual = (
        torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        for model in (stock, converted)
    )
    return float((actual - expected).norm() / expected.norm())


def peak_bytes(model: nn.Module, images: Tensor) -> int:
    """Measures a step's peak above the weights and their gradients, which exist already."""
    with PeakMemory(images.device) as memory:
        loss_of(model, images).backward()
    return memory.added_bytes


def row(name: str, batch: int, side: int) -> list[str]:
    torch.manual_seed(0)
    stock = NETWORKS[name]()
    models = stock, convert(copy.deepcopy(stock))
    images = torch.randn(batch, 3, side, side)
    kept = [kept_bytes(model, images) for model in models]
    peak = [peak_bytes(model, images) for model in models]
    for model in models:
        for _ in range(2):  # the second pass has a plan
            model.zero_grad()
            torch.manual_seed(0)
            outputs = tensors_in(model.double()(images[:2, :, :64, :64].double()))
            torch.autograd.backward(outputs, [torch.randn(y.shape).double() for y in outputs])
    ratios = [f"{ours / theirs:.2f}" for theirs, ours in (kept, peak)]
    return [name, f"{kept[0] / 2**20:.0f}", *ratios, f"{gradient_error(*models):.0e}"]


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--only", default="", help="measure the networks with this in their name")
    options = parser.parse_args(arguments)
    print_header("Network", "Stock keeps, MiB", "Kept", "Peak", "Gradient error")
    for name in NETWORKS:
        if options.only in name:
            print_row(*row(name, options.batch, options.side))
