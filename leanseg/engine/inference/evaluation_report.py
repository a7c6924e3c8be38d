"""The tables and pictures of `leanseg evaluate`."""

import itertools
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from leanseg.data.io.tables import write_csv
from leanseg.data.palette import mistakes, overlay, viewable
from leanseg.data.source import Colour
from leanseg.engine.inference.evaluation import Evaluation
from leanseg.engine.inference.examples import Example
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.scores import short_name
from leanseg.errors import UserError
from leanseg.files import write_figure, write_json
from leanseg.outputs import REPORTS, Inputs, clear_report, set_aside, unrecorded_report
from leanseg.tables import text_table

LEGEND_CLASSES = 24
SUMMARY = "evaluation.json"
_DETAILS = ("class_iou.csv", "confusion.csv", "images.csv", "confusion.png")


class ClassScore(NamedTuple):
    """None stands for 0 / 0."""

    name: str
    iou: float | None
    precision: float | None
    recall: float | None
    pixels: int
    taken_for: str  # the class that most of its missed pixels went to
    dice: float | None = None  # last, since readers of the CSV file may count its columns


def class_scores(confusion: Confusion, classes: Sequence[str]) -> list[ClassScore]:
    counts = confusion.counts.numpy()
    missed = counts - np.diag(counts.diagonal())
    shares = confusion.class_iou(), confusion.class_precision(), confusion.class_recall()
    rows = zip(classes, *shares, confusion.class_dice(), strict=True)
    scores = []
    for i, (name, iou, precision, recall, dice) in enumerate(rows):
        taken_for = classes[missed[i].argmax()] if missed[i].any() else ""
        scores.append(
            ClassScore(name, iou, precision, recall, int(counts[i].sum()), taken_for, dice)
        )
    return scores


def score_table(confusion: Confusion, classes: Sequence[str], split: str) -> str:
    rows = [["class", "IoU", "Dice", "precision", "recall", "pixels", "taken for"]]
    for score in class_scores(confusion, classes):
        shares = score.iou, score.dice, score.precision, score.recall
        cells = ("-" if x is None else f"{100 * x:.1f}" for x in shares)
        rows.append(
            [short_name(score.name), *cells, f"{score.pixels:,}", short_name(score.taken_for)]
        )
    return (
        f"{text_table(rows, right=range(1, 6))}\n"
        f"{split}: mIoU {100 * confusion.miou():.2f}, mean Dice {100 * confusion.dice():.2f}, "
        f"pixel accuracy {100 * confusion.pixel_accuracy():.2f}"
    )


def claim_report(page: Path, worst: int, split: str) -> None:
    """Refuses before the scoring if the report, which lies beside its page, would cost a file."""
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
    leaked: int,
) -> dict[str, Any]:
    """Writes the tables and pictures, and returns what evaluation.json holds."""
    confusion = evaluation.confusion
    counts = confusion.counts.tolist()
    split = settings["split"]
    summary = {
        "split": split,
        **confusion.scores(classes),
        "pixel_accuracy": confusion.pixel_accuracy(),
        "images": len(evaluation.images),
        "leaked_images": leaked,
        "classes": list(classes),
        "confusion": counts,
        "settings": settings,
    }
    write_json(out / SUMMARY, summary, REPORTS.file)
    rows = ([name, *row] for name, row in zip(classes, counts, strict=True))
    tables: dict[str, list[Sequence[object]]] = {
        "class_iou.csv": _with_split(class_scores(confusion, classes), split),
        "confusion.csv": [[f"{split}: labelled \\ predicted", *classes], *rows],
        "images.csv": _with_split(evaluation.images, split),
    }
    for name, table in tables.items():
        write_csv(out / name, table, REPORTS.file)
    # Names are text: a $ starts no formula. A letter that the font lacks shows as a box.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        write_figure(
            _confusion_figure(confusion, classes, split), out / "confusion.png", REPORTS.file
        )
        for rank, example in enumerate(evaluation.examples, 1):
            figure = _example_figure(example, classes, colours, split)
            write_figure(figure, _worst_file(out, rank), REPORTS.file)
    return summary


def _with_split(rows: Sequence[Any], split: str) -> list[Sequence[object]]:
    """Named tuples as a table, with the split in a last column."""
    return [(*rows[0]._fields, "split"), *((*row, split) for row in rows)]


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


def _example_figure(
    example: Example, classes: Sequence[str], colours: Sequence[Colour], split: str
) -> Figure:
    score, image, truth, predicted = example
    picture = viewable(image)
    panels = {
        "image": picture,
        "labels": overlay(picture, truth, colours),
        "prediction": overlay(picture, predicted, colours),
        "wrong pixels": mistakes(picture, truth, predicted),
    }
    areas = np.bincount(np.concatenate([truth.ravel(), predicted.ravel()]))[: len(classes)]
    largest = [i for i in np.argsort(-areas)[:LEGEND_CLASSES] if areas[i]]
    aspect = np.clip(truth.shape[0] / truth.shape[1], 0.2, 1.5)
    figure = Figure((12, 12 * aspect + 1.2 + len(largest) / 24), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        axes.imshow(pixels, interpolation="nearest")
        axes.set_title(title)
        axes.set_axis_off()
    figure.suptitle(
        f"{split}, {short_name(PurePath(score.name).name, 90)}: {score.wrong:.1%} wrong"
    )
    figure.legend(
        [Patch(facecolor="#" + bytes(colours[i]).hex(), edgecolor="black") for i in largest],
        [f"{i} {short_name(classes[i], 20)}" for i in largest],
        loc="outside lower center",
        ncols=6,
        frameon=False,
    )
    return figure
