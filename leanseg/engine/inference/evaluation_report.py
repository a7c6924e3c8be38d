"""Writes the tables and pictures of `leanseg evaluate`."""

import itertools
import json
import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import matplotlib
import numpy as np
import PIL.Image
from matplotlib.figure import Figure

from leanseg.data.io.tables import write_csv
from leanseg.data.palette import mistakes, overlay, viewable
from leanseg.data.sheets import legend_of, titled_sheet
from leanseg.data.source import Colour
from leanseg.engine.inference.evaluation import Evaluation
from leanseg.engine.inference.examples import Example, ImageScore
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.scores import short_name
from leanseg.errors import UserError
from leanseg.files import write_figure, write_json
from leanseg.outputs import REPORTS, Inputs, clear_report, set_aside, unrecorded_report
from leanseg.tables import percent, text_table

SMALLEST_PANEL = 512  # pixels; a smaller image is enlarged in worst/
# New columns come last, since readers of the CSV file may count them.
CLASS_COLUMNS = ("name", "iou", "precision", "recall", "pixels", "taken_for", "dice")
SUMMARY = "evaluation.json"
_DETAILS = ("class_iou.csv", "confusion.csv", "images.csv", "confusion.png")


def score_table(confusion: Confusion, classes: Sequence[str], split: str) -> str:
    """Lays out the scores of each class and their means, for the terminal."""
    rows = [["class", "IoU", "Dice", "precision", "recall", "pixels", "taken for"]]
    for name, iou, precision, recall, pixels, taken_for, dice in _class_rows(confusion, classes):
        shares = map(percent, (iou, dice, precision, recall))
        rows.append([short_name(name), *shares, f"{pixels:,}", short_name(taken_for)])
    return (
        f"{text_table(rows, right=range(1, 6))}\n"
        f"{split}: mIoU {percent(confusion.miou())}, mean Dice {percent(confusion.dice())}, "
        f"pixel accuracy {percent(confusion.pixel_accuracy())}"
    )


def _class_rows(confusion: Confusion, classes: Sequence[str]) -> Iterable[tuple[Any, ...]]:
    """Gives CLASS_COLUMNS for each class. It is "taken for" the class that got most misses."""
    counts = confusion.counts.numpy()
    missed = counts - np.diag(counts.diagonal())
    taken_for = [classes[row.argmax()] if row.any() else "" for row in missed]
    shares = confusion.class_iou(), confusion.class_precision(), confusion.class_recall()
    pixels = counts.sum(1).tolist()
    return zip(classes, *shares, pixels, taken_for, confusion.class_dice(), strict=True)


def claim_report(page: Path, worst: int, split: str) -> None:
    """Refuses, before any scoring, a report in `page`'s folder that would replace a user's file."""
    out = page.parent
    with suppress(OSError, ValueError, LookupError, TypeError):
        held = json.loads((out / SUMMARY).read_bytes())["split"]
        if held != split and "test" in (held, split):
            raise UserError(f"{out} holds the scores of {held}. Name another out= for {split}.")
    details = [page, *(out / name for name in _DETAILS)]
    pictures = (_worst_file(out, rank) for rank in itertools.count(1))
    earlier = [*details, *itertools.takewhile(Path.is_file, pictures)]
    set_aside(out, unrecorded_report(out / SUMMARY, ("miou", "confusion", "settings"), earlier))
    REPORTS.claim([out / SUMMARY, *details, *(_worst_file(out, n + 1) for n in range(worst))])


def make_room(page: Path, inputs: Inputs) -> None:
    """Clears away all of the earlier report first, so that a kill leaves no mixture of two."""
    out = page.parent
    files = [page, *(out / name for name in (SUMMARY, *_DETAILS)), *out.glob("worst/*.jpg")]
    clear_report(out / SUMMARY, inputs, files)


def write_report(
    out: Path,
    evaluation: Evaluation,
    classes: Sequence[str],
    colours: Sequence[Colour],
    settings: dict[str, Any],
    trust: dict[str, Any],
) -> dict[str, Any]:
    """Writes the tables and pictures, and returns what evaluation.json holds, with `trust`."""
    confusion = evaluation.confusion
    counts = confusion.counts.tolist()
    split = settings["split"]
    summary = {
        "split": split,
        **confusion.scores(classes),
        **evaluation.objects.scores(classes),
        "pixel_accuracy": confusion.pixel_accuracy(),
        **trust,
        "classes": list(classes),
        "confusion": counts,
        "settings": settings,
    }
    write_json(out / SUMMARY, summary, REPORTS.file)
    matrix = [[f"{split}: labelled \\ predicted", *classes]]
    matrix += ([name, *row] for name, row in zip(classes, counts, strict=True))
    write_csv(out / "confusion.csv", matrix, REPORTS.file)
    errors = zip(_class_rows(confusion, classes), *evaluation.objects.errors(), strict=True)
    by_class = ((*row, area, count) for row, area, count in errors)
    for name, columns, rows in (
        ("class_iou.csv", (*CLASS_COLUMNS, "area_error", "count_error"), by_class),
        ("images.csv", ImageScore._fields, evaluation.images),
    ):
        write_csv(out / name, [(*columns, "split"), *((*row, split) for row in rows)], REPORTS.file)
    # Names are text: a $ starts no formula. A letter that the font lacks shows as a box.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = _confusion_figure(confusion, classes, split)
        write_figure(figure, out / "confusion.png", REPORTS.file)
    for rank, example in enumerate(evaluation.examples, 1):
        with REPORTS.file(_worst_file(out, rank)) as file:
            _example_sheet(example, classes, colours, split).save(file, "JPEG", quality=90)
    return summary


def _worst_file(out: Path, rank: int) -> Path:
    return out / "worst" / f"{rank:03}.jpg"


def _confusion_figure(confusion: Confusion, classes: Sequence[str], split: str) -> Figure:
    counts = confusion.counts.numpy()
    shown = np.flatnonzero(counts.sum(0) + counts.sum(1))
    counts = counts[np.ix_(shown, shown)]
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    roomy = len(shown) <= 30
    side = 4 + len(shown) * (0.35 if roomy else 0.11)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    names, size = [short_name(classes[i], 24) for i in shown.tolist()], 9 if roomy else 6
    axes.set_xticks(range(len(shown)), names, rotation=90, fontsize=size)
    axes.set_yticks(range(len(shown)), names, fontsize=size)
    axes.set(xlabel="predicted", ylabel="labelled", title=f"{split}: % of each class's pixels")
    if roomy:
        for row, column in np.argwhere(shares > 0.5):
            share = shares[row, column]
            ink = "white" if share > 55 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=ink, fontsize=8)
    return figure


def _example_sheet(
    example: Example, classes: Sequence[str], colours: Sequence[Colour], split: str
) -> PIL.Image.Image:
    score, image, truth, predicted = example
    picture, zoom = viewable(image), math.ceil(SMALLEST_PANEL / max(truth.shape))
    panels = {
        "image": picture,
        "labels": overlay(picture, truth, colours),
        "prediction": overlay(picture, predicted, colours),
        "wrong pixels": mistakes(picture, truth, predicted),
    }
    large = [pixels.repeat(zoom, 0).repeat(zoom, 1) for pixels in panels.values()]
    titles = PurePath(score.name).name, f"{split}: {score.wrong:.1%} wrong"
    legend = legend_of((truth, predicted), classes, colours)
    return titled_sheet(titles, [large[:2], large[2:]], legend, list(panels))
