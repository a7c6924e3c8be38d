"""Activation memory for each added image, against stock: from shapes, or measured.

    python -m scripts.memory_table                    # from shapes
    python -m scripts.memory_table --measure --crop 320 --batches 2 3 --json memory.json

The difference between two batch sizes leaves out all that does not grow with the batch.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.sizes import MIB
from scripts.step_arms import RIVALS, Setting, build_estimator, build_step, markdown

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
    """With `real`, the estimate's worst error is given too."""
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


def table(results: Sequence[dict[str, Any]]) -> str:
    """The first arm in MiB, and the others as ratios to it."""
    base, *others = results[0]["arms"]
    measured = results[0]["measured"]
    rows = [["", f"{base}, MiB", *others, *["worst error of the estimated peak"] * measured]]
    for result in results:
        arms = result["arms"]
        unit = arms[base]["image_bytes"]
        row = [Setting.of(result).title, f"{unit / MIB:,.0f}"]
        row += [f"{arms[name]['image_bytes'] / unit:.3f}" for name in others]
        if measured:
            row.append(f"{max((arm['estimate_error'] for arm in arms.values()), key=abs):+.1%}")
        rows.append(row)
    return markdown(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--settings", nargs="+", choices=tuple(SETTINGS), default=tuple(SETTINGS))
    parser.add_argument("--arms", nargs="+", choices=tuple(RIVALS), default=DEFAULT_ARMS)
    parser.add_argument("--crop", type=int, default=768)
    parser.add_argument("--batches", type=int, nargs=2, default=(4, 8))
    parser.add_argument("--measure", action="store_true", help="run real steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    flags = parser.parse_args(arguments)
    if not 0 < flags.batches[0] < flags.batches[1]:
        parser.error("--batches takes a smaller batch and a larger one")
    how = flags.crop, flags.batches, torch.device(flags.device), flags.measure
    results = []
    for name in flags.settings:
        setting = SETTINGS[name]
        about = {"crop": flags.crop, "batches": flags.batches, "measured": flags.measure}
        arms = {arm: cell(setting, arm, *how) for arm in flags.arms}
        results.append({**asdict(setting), **about, "arms": arms})
    print(
        f"Activation memory for each added image, {'measured' if flags.measure else 'from shapes'}"
        f" on {flags.device}: batch {flags.batches[0]} to {flags.batches[1]} of "
        f"{flags.crop}×{flags.crop}\n\n{table(results)}"
    )
    if flags.json:
        flags.json.parent.mkdir(parents=True, exist_ok=True)
        flags.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
