"""Estimates or measures the activation memory for each added image, against stock.

    python -m scripts.benchmarks memory                    # from shapes
    python -m scripts.benchmarks memory --measure --crop 320 --batches 2 3 --json memory.json

The difference between two batch sizes leaves out all that does not grow with the batch.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.sizes import MIB
from scripts.benchmarks.shared.arguments import add_json, make_parser
from scripts.benchmarks.shared.devices import add_device
from scripts.benchmarks.shared.output import print_header, print_row, write_json
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator, build_step

SETTINGS = {
    "resnet50": Setting(),
    "resnet101": Setting(backbone="resnet101"),
    "classes150": Setting(classes=150),
    "bf16": Setting(precision="bf16"),
    "plus": Setting(model="deeplab_plus"),
}
DEFAULT_ARMS = ("stock", "checkpoint", "inplace", "light", "max")


def cell(
    setting: Setting, arm: str, crop: int, batches: Sequence[int], device: torch.device, real: bool
) -> dict[str, Any]:
    """Estimates one arm's bytes an image. `real` measures them, and adds the estimate's error."""
    estimator = build_estimator(setting, RIVALS[arm], device.type)
    estimates = footprints = [estimator.step(batch, (crop, crop)) for batch in batches]
    result: dict[str, Any] = {}
    if real:
        step = build_step(setting, RIVALS[arm], device)
        noise = (noise_batch(batch, (crop, crop), setting.classes) for batch in batches)
        footprints = [measure_step(step, [batch]) for batch in noise]
        errors = [
            e.peak_bytes / m.peak_bytes - 1 for e, m in zip(estimates, footprints, strict=True)
        ]
        result["peak_bytes"] = [footprint.peak_bytes for footprint in footprints]
        result["estimate_error"] = max(errors, key=abs)
    added = footprints[1].activation_bytes - footprints[0].activation_bytes
    return {"image_bytes": added // (batches[1] - batches[0]), **result}


def print_table(results: Sequence[dict[str, Any]]) -> None:
    """Prints the first arm in MiB, and the others as ratios to it."""
    base, *others = results[0]["arms"]
    measured = results[0]["measured"]
    print_header("", f"{base}, MiB", *others, *["worst error of the estimated peak"] * measured)
    for result in results:
        arms = result["arms"]
        unit = arms[base]["image_bytes"]
        row = [Setting.of(result).title, f"{unit / MIB:,.0f}"]
        row += [f"{arms[name]['image_bytes'] / unit:.3f}" for name in others]
        if measured:
            row.append(f"{max((arm['estimate_error'] for arm in arms.values()), key=abs):+.1%}")
        print_row(*row)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--settings", nargs="+", choices=tuple(SETTINGS), default=tuple(SETTINGS))
    parser.add_argument("--arms", nargs="+", choices=tuple(RIVALS), default=DEFAULT_ARMS)
    parser.add_argument("--crop", type=int, default=768)
    parser.add_argument("--batches", type=int, nargs=2, default=(4, 8))
    parser.add_argument("--measure", action="store_true", help="run real steps")
    add_device(parser, "cpu")
    add_json(parser)
    options = parser.parse_args(arguments)
    if not 0 < options.batches[0] < options.batches[1]:
        parser.error("--batches takes a smaller batch and a larger one")
    how = options.crop, options.batches, options.device, options.measure
    results = []
    for name in options.settings:
        setting = SETTINGS[name]
        about = {"crop": options.crop, "batches": options.batches, "measured": options.measure}
        arms = {arm: cell(setting, arm, *how) for arm in options.arms}
        results.append({**asdict(setting), **about, "arms": arms})
    source = "measured" if options.measure else "from shapes"
    print(
        f"Activation memory for each added image, {source} on {options.device}: "
        f"batch {options.batches[0]} to {options.batches[1]} of {options.crop}×{options.crop}\n"
    )
    print_table(results)
    write_json(options.json, results)
