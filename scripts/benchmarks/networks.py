"""Measures the memory or the time of a step on leanseg's U-Net, and on timm's and smp's networks.

    python -m scripts.benchmarks networks memory --batch 4 --crop 512
    python -m scripts.benchmarks networks time --batch 2 --crop 320

Each figure is a whole training step as a ratio to stock's.
"""

from collections.abc import Sequence

import torch

from leanseg.engine.device import DTYPES
from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.sizes import MIB
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.devices import add_device
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator, build_step
from scripts.benchmarks.step import benchmark

WITHOUT_BATCH_NORM = ("convnext_tiny", "swin_tiny_patch4_window7_224", "vit_small_patch16_224")
BACKBONES = ("resnet50d", "regnety_016", "hrnet_w18", "efficientnet_b0", "mobilenetv3_large_100")
NETWORKS = (
    *(("unet", name) for name in ("dinov2_small", "resnet18")),
    *(("deeplab_plus", f"timm:{name}") for name in (*BACKBONES, *WITHOUT_BATCH_NORM)),
    *((f"smp:{arch}", "resnet34") for arch in ("Unet", "FPN", "UPerNet")),
)
ARMS = ("stock", "inplace", "light", "max")


def memory_row(setting: Setting, batch: int, crop: int, device: torch.device) -> list[str]:
    size, found, errors = (crop, crop), {}, []
    batches = [noise_batch(batch, size, setting.classes)]
    for arm in ARMS:
        step = build_step(setting, RIVALS[arm], device)
        found[arm] = measure_step(step, batches, alone=False).activation_bytes
        estimate = build_estimator(setting, RIVALS[arm], device.type).step(batch, size)
        errors.append(estimate.activation_bytes / found[arm] - 1)
    ratios = [f"{found[arm] / found['stock']:.2f}" for arm in ARMS[1:]]
    checkpointed = ""
    if setting.backbone.removeprefix("timm:") in WITHOUT_BATCH_NORM:  # with our head and loss
        step = build_step(setting, RIVALS["twin_checkpoint"], device)
        rival = measure_step(step, batches, alone=False).activation_bytes
        checkpointed = f"{rival / found['stock']:.2f}"
    return [f"{found['stock'] / MIB:,.0f}", *ratios, checkpointed, f"{max(errors, key=abs):+.1%}"]


def time_row(setting: Setting, batch: int, crop: int, device: torch.device) -> list[str]:
    arms = benchmark(setting, ARMS, batch, crop, 3, device)["arms"]
    stock, *others = (arms[arm]["step_seconds"] for arm in ARMS)
    return [f"{stock:.2f}", *(f"{seconds / stock:.2f}" for seconds in others)]


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("what", choices=("memory", "time"))
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=320)
    parser.add_argument("--precision", choices=tuple(DTYPES), default="fp32")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the networks' names")
    add_device(parser, "cpu")
    options = parser.parse_args(arguments)
    header, row = ["stock, s", "default", "`light`", "`max`"], time_row
    if options.what == "memory":
        header = ["stock, MiB", *header[1:], "timm's checkpointing", "worst error of the estimate"]
        row = memory_row
    print_header("Network", *header)
    for head, backbone in NETWORKS:
        if any(part in f"{head} {backbone}" for part in options.only):
            setting = Setting(head, backbone, stride=16, precision=options.precision)
            cells = row(setting, options.batch, options.crop, options.device)
            print_row(f"{head} on {backbone}", *cells)
