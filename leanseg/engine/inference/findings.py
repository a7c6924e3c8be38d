"""Stores the best validation's confusion matrix and examples, which report.html then shows."""

import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leanseg.config.run_folder import FINDINGS
from leanseg.data.palette import shrunk
from leanseg.data.source import Colour
from leanseg.engine.inference.examples import Example, ImageScore
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.interval import Overlap
from leanseg.engine.records.summary import Summary, same_scores
from leanseg.files import WriteFailed, atomic_file

KINDS, ARRAYS = ("worst", "best"), ("image", "truth", "predicted")


@dataclass(frozen=True)
class Findings:
    """A confusion matrix, and the worst and best predictions, with the classes to draw them."""

    classes: Sequence[str]
    colours: Sequence[Colour]
    confusion: Confusion
    worst: list[Example]
    best: list[Example]
    overlaps: Sequence[Overlap] = ()  # of each image; they are not stored
    uncertainty: float | None = None  # the images' mean, which the weights record


def save_findings(run: Path, findings: Findings, step: int) -> None:
    """Writes best_validation.npz. A failure costs only a part of the report, so it is ignored."""
    header = {"step": step, "classes": findings.classes, "colours": findings.colours}
    arrays: dict[str, Any] = {"confusion": findings.confusion.counts.cpu().numpy()}
    for kind in KINDS:
        examples = getattr(findings, kind)
        header[kind] = [example.score for example in examples]
        for number, (_, *pictures) in enumerate(examples):
            names = (f"{kind}_{number}_{name}" for name in ARRAYS)
            arrays |= zip(names, shrunk(*pictures), strict=True)
    with suppress(WriteFailed), atomic_file(run / FINDINGS) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def read_findings(run: Path, summary: Summary) -> Findings | None:
    """Reads best_validation.npz. None if it is missing, damaged or at odds with the summary."""
    try:
        with np.load(run / FINDINGS) as file:
            header = json.loads(file["header"].tobytes())
            confusion = Confusion(len(header["classes"]))
            confusion.counts = torch.from_numpy(file["confusion"])
            worst, best = (
                [
                    Example(ImageScore(*score), *(file[f"{kind}_{i}_{name}"] for name in ARRAYS))
                    for i, score in enumerate(header[kind])
                ]
                for kind in KINDS
            )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    scores = confusion.scores(header["classes"])["class_iou"]
    if header["step"] != summary["best_step"] or not same_scores(summary["class_iou"], scores):
        return None
    return Findings(header["classes"], header["colours"], confusion, worst, best)
