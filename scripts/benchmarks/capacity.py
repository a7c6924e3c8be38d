"""Estimates the largest batch and crop for the paper's networks on a 12 GiB card.

    python -m scripts.benchmarks capacity            # from shapes
    python -m scripts.benchmarks capacity --check    # and estimates against small real steps

The paper's settings: its head, stride 8, leaky ReLU, float32, SGD, and Cityscapes' 19 classes.
"""

from collections.abc import Sequence
from dataclasses import replace

from leanseg.config.load import load_config
from leanseg.data.demo import open_demo
from leanseg.data.official.cityscapes import CLASSES
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, MemoryOptions, Planner
from leanseg.sizes import MIB
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row

PAPER = (
    "model=deeplab_mapillary model.output_stride=8 model.pretrained=false "
    "bn.activation=leaky_relu train.precision=fp32 optim=sgd"
)
CITYSCAPES_IMAGE = (1024, 2048)
COMPARED = {
    "stock": ARMS["stock"],
    "standard": MemoryOptions(inplace=False, fused=True, lean=True, recompute="none"),
    "in-place": ARMS["in-place"],
    "max": ARMS["max"],
}


def make_planner(backbone: str, *overrides: str) -> Planner:
    cfg = load_config([*PAPER.split(), f"backbone={backbone}", *overrides])
    planner = Planner(cfg, replace(open_demo((32, 32)), classes=CLASSES))
    planner.validation_size = CITYSCAPES_IMAGE
    return planner


def print_capacity(backbone: str, budget: str, batch: int, crop: int) -> None:
    planner = make_planner(backbone, "train.device=cuda", f"memory.budget={budget}")
    room = planner.budget().tensors
    plans = {name: FitPlan(arm, batch, (crop, crop)) for name, arm in COMPARED.items()}
    by_batch = {name: planner.largest_batch(plan, room) for name, plan in plans.items()}
    for name, plan in plans.items():
        found, standard = by_batch[name], by_batch["standard"]
        by_crop = planner.largest_crop(plan, room)
        ratio = f"{found.batch / standard.batch:.2f}" if found and standard else ""
        sizes = str(found.batch if found else "none"), str(by_crop.crop[0] if by_crop else "none")
        print_row(backbone, name, sizes[0], ratio, sizes[1])


def print_real_steps(backbone: str, batch: int, crop: int) -> None:
    planner = make_planner(backbone)
    for name, arm in COMPARED.items():
        plan = FitPlan(arm, batch, (crop, crop))
        measured = planner.measure(plan)
        cells = ["out of memory", "", "", ""]
        if measured:
            pairs = zip(measured, planner.step(plan), strict=True)
            cells = [c for m, e in pairs for c in (f"{m / MIB:,.0f}", f"{e / m - 1:+.1%}")]
        print_row(backbone, name, *cells)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--backbones", nargs="+", default=("resnext101", "wide_resnet38"))
    parser.add_argument("--budget", default="12GiB", help="the card's size (%(default)s)")
    parser.add_argument("--batch", type=int, default=4, help="for the largest crop")
    parser.add_argument("--crop", type=int, default=512, help="for the largest batch")
    parser.add_argument("--check", action="store_true", help="also run real steps")
    parser.add_argument("--check-size", type=int, nargs=2, default=(2, 192), metavar=("N", "SIDE"))
    options = parser.parse_args(arguments)

    print(f"Estimates for a GPU of {options.budget}\n")
    by_batch, by_crop = f"largest batch at {options.crop}", f"largest crop at batch {options.batch}"
    print_header("backbone", "", by_batch, "of standard", by_crop)
    for backbone in options.backbones:
        print_capacity(backbone, options.budget, options.batch, options.crop)
    if options.check:
        batch, side = options.check_size
        print(f"\nReal steps of {batch}×{side}×{side}\n")
        error = "error of the estimate"
        print_header("backbone", "", "peak, MiB", error, "activations, MiB", error)
        for backbone in options.backbones:
            print_real_steps(backbone, batch, side)
