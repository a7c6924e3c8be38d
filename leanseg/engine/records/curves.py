"""Reads a run's log as curves for charts: each maps steps to values."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from leanseg.engine.records.log import read_records
from leanseg.engine.records.scores import MIOU, Monitor

Curve = dict[int, float]


class Curves(NamedTuple):
    loss: Curve  # skipped steps have none
    lr: Curve
    miou: Curve
    monitored: Curve


def read_curves(run: Path, monitor: Monitor = MIOU) -> Curves:
    curves = Curves({}, {}, {}, {})
    for record in read_records(run):
        if "val_step" in record:
            curves.miou[record["val_step"]] = record["val_miou"]
            with suppress(KeyError):  # an earlier run may have other classes, or no Dice
                curves.monitored[record["val_step"]] = monitor.of_record(record)
        elif record.get("loss") is not None:
            curves.loss[record["step"]] = record["loss"]
            curves.lr[record["step"]] = record["lr"]
    return curves


def windowed(values: Mapping[int, float], steps: int, points: int) -> Curve:
    """Thins a curve to `points` means over equal windows, each at its window's last step."""
    width = math.ceil(steps / points)
    windows: dict[int, list[float]] = {}
    for step, value in values.items():
        windows.setdefault(min(steps, math.ceil(step / width) * width), []).append(value)
    return {step: sum(window) / len(window) for step, window in windows.items()}
