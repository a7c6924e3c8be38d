"""Fills in what older summaries, checkpoints and weights files lack."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leanseg.data.official import vistas
from leanseg.data.source import IMAGENET_MEAN
from leanseg.engine.records.log import read_records
from leanseg.engine.records.scores import MIOU, Monitor, dice_of, mean_of
from leanseg.models.external.timm_models import normalisation

if TYPE_CHECKING:
    from leanseg.engine.records.weights import ModelInfo


def completed(summary: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that an older summary lacks. Only Dice can be worked out from IoU."""
    by_class = summary["class_iou"]
    dice = by_class and {name: dice_of(iou) for name, iou in by_class.items()}
    derived = {
        "monitor": MIOU.name,
        "score": summary["miou"],
        "dice": mean_of(dice.values()) if dice else None,
        "class_dice": dice,
        "class_precision": None,
        "class_recall": None,
        "stopped_early": False,
    }
    whole = summary | {key: value for key, value in derived.items() if key not in summary}
    return whole | {"baseline": completed(other)} if (other := whole.get("baseline")) else whole


def completed_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Adds what format 1 lacks. It had no weight average, and always monitored the mIoU."""
    history = checkpoint["history"]
    setting = {"ema": 0.0, "monitor": MIOU.name} | checkpoint["setting"]
    to_beat = history["best"] and MIOU.of_record(history["best"])
    return checkpoint | {"setting": setting, "history": {"to_beat": to_beat} | history}


def completed_info(info: "ModelInfo") -> "ModelInfo":
    """Fills in what formats 1 and 2 do not record, from how their runs read images."""
    name = info.spec.timm_name
    usual = max(abs(mean) + std for mean, std in zip(info.mean, info.std, strict=True))
    is_8_bit = info.mean in (IMAGENET_MEAN, vistas.MEAN, name and normalisation(name)[0])
    return replace(
        info,
        antialias=bool(info.longer_side) and info.mean != vistas.MEAN,
        levels=None if is_8_bit else (max(map(abs, info.mean)), usual),
        precision="fp32",  # in which they were all validated
    )


def logged_step(run: Path, best: dict[str, Any], monitor: Monitor) -> int:
    """Finds the step of weights that do not store it. The log may have a later best than `best`."""
    with suppress(OSError, ValueError):
        for record in read_records(run):
            if record.get("val_step", 0) > best["val_step"] and (
                monitor.of_record(record) >= monitor.of_record(best)
            ):
                best = record
    return int(best["val_step"])
