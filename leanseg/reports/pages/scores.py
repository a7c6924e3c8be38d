"""Prepares scores by class, confusions and examples for the pages of a run and an evaluation."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanseg.data.palette import colourise, mistakes, shrunk
from leanseg.data.sheets import legend_of
from leanseg.data.source import Colour
from leanseg.engine.inference.examples import Example
from leanseg.engine.inference.findings import Findings
from leanseg.engine.records.scores import BY_CLASS
from leanseg.engine.records.summary import Summary
from leanseg.reports.pages.render import Content, Strip, data_url
from leanseg.tables import percent

MOST_NAMED = 24  # classes in a matrix with names and figures; more make a picture
LISTED_CONFUSIONS = 8
WHITE, BLUE = np.array([255, 255, 255]), np.array([20, 80, 140])


class ClassTable(NamedTuple):
    """A row for each class: its id, name and colour, a bar's length from 0 to 1, and its cells."""

    titles: list[str]  # of the cells; the bar belongs to the first
    rows: list[tuple[int, str, Colour | None, float | None, list[str]]]


class Matrix(NamedTuple):
    """A confusion matrix as a page shows it."""

    names: Sequence[str]
    rows: list[list[tuple[float, Colour]]]  # % of the row's pixels, and its shade
    picture: str | None  # in place of the rows
    largest: list[list[str]]  # a table of the confusions with the most pixels


def class_table(
    scores: Summary, colours: Sequence[Colour] | None, baseline: Summary | None = None
) -> ClassTable:
    columns = [(title, scores[key]) for key, title in BY_CLASS.items() if scores.get(key)]
    if baseline and baseline.get("class_iou"):
        columns.insert(1, ("baseline IoU", baseline["class_iou"]))
    rows = [
        (i, name, colours[i] if colours else None, iou, [percent(c.get(name)) for _, c in columns])
        for i, (name, iou) in enumerate(scores["class_iou"].items())
    ]
    return ClassTable([title for title, _ in columns], rows)


def findings_content(findings: Findings) -> Content:
    """Prepares the confusion matrix, and the worst and best predictions, for a template."""
    worst, best = ({one.score: one for one in kind} for kind in (findings.worst, findings.best))
    if worst.keys() & best:  # in a small split. The worse half then counts as the worst
        worst = dict(islice(worst.items(), (len(worst | best) + 1) // 2))
    return {
        "matrix": _matrix(findings.confusion.counts.numpy(), findings.classes),
        "worst": [_strip(one, findings) for one in worst.values()],
        "best": [_strip(one, findings) for one in best.values() if one.score not in worst],
    }


def _strip(example: Example, findings: Findings) -> Strip:
    (score, *pictures), colours = example, findings.colours
    picture, truth, predicted = shrunk(*pictures)
    panels = [  # masks are solid and lossless, so that their colours are exactly the legend's
        ("image", data_url(picture)),
        ("label", data_url(colourise(truth, colours), "png")),
        ("prediction", data_url(colourise(predicted, colours), "png")),
        ("wrong pixels, in red", data_url(mistakes(picture, truth, predicted))),
    ]
    legend = legend_of((truth, predicted), findings.classes, colours)
    return Strip(score.name, f"{score.wrong:.1%} of its labelled pixels are wrong", panels, legend)


def _matrix(counts: NDArray[np.int64], names: Sequence[str]) -> Matrix:
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    # By the square root, or the small shares off the diagonal would not show.
    shades = (WHITE + np.sqrt(shares)[..., None] * (BLUE - WHITE)).astype(np.uint8)
    missed = counts - np.diag(counts.diagonal())
    order = np.argsort(-missed, axis=None, kind="stable")[:LISTED_CONFUSIONS]
    largest = [["labelled", "predicted as", "pixels", "% of the class"]]
    for row, column in (divmod(cell, len(names)) for cell in order.tolist()):
        if pixels := missed[row, column]:
            largest.append([names[row], names[column], f"{pixels:,}", percent(shares[row, column])])
    if len(names) > MOST_NAMED:
        return Matrix(names, [], data_url(shades, "png"), largest)
    lines = zip((100 * shares).tolist(), shades.tolist(), strict=True)
    return Matrix(names, [list(zip(*line, strict=True)) for line in lines], None, largest)
