"""What a run's page and an evaluation's share: scores by class, confusions and examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import Colour
from leanseg.engine.inference.examples import Example
from leanseg.engine.inference.findings import Findings
from leanseg.engine.records.scores import BY_CLASS
from leanseg.engine.records.summary import Summary
from leanseg.reports.pages.pictures import Strip, data_url, example_strip
from leanseg.reports.pages.render import Content

MOST_NAMED = 24  # classes in a matrix with names and figures; more make a picture
LISTED_CONFUSIONS = 8
WHITE, BLUE = np.array([255, 255, 255]), np.array([20, 80, 140])


class ClassRow(NamedTuple):
    label: int
    name: str
    colour: Colour | None
    share: float | None  # the bar's, from 0 to 1
    cells: list[str]


class ClassTable(NamedTuple):
    titles: list[str]  # of the cells; the bar belongs to the first
    rows: list[ClassRow]


class Matrix(NamedTuple):
    names: Sequence[str]
    rows: list[list[tuple[float, Colour]]]  # % of the row's pixels, and its shade
    picture: str | None  # in place of the rows
    largest: list[list[str]]  # a table of the confusions with the most pixels


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def class_table(
    scores: Summary, colours: Sequence[Colour] | None, baseline: Summary | None = None
) -> ClassTable:
    columns = [(title, scores[key]) for key, title in BY_CLASS.items() if scores.get(key)]
    if baseline and baseline.get("class_iou"):
        columns.insert(1, ("baseline IoU", baseline["class_iou"]))
    rows = [
        ClassRow(
            i,
            name,
            colours[i] if colours else None,
            iou,
            [percent(c.get(name)) for _, c in columns],
        )
        for i, (name, iou) in enumerate(scores["class_iou"].items())
    ]
    return ClassTable([title for title, _ in columns], rows)


def findings_content(findings: Findings) -> Content:
    def strips(examples: list[Example]) -> list[Strip]:
        return [example_strip(one, findings.classes, findings.colours) for one in examples]

    worst, best = _apart(findings.worst, findings.best)
    matrix = _matrix(findings.confusion.counts.numpy(), findings.classes)
    return {"matrix": matrix, "worst": strips(worst), "best": strips(best)}


def _apart(worst: list[Example], best: list[Example]) -> tuple[list[Example], list[Example]]:
    """In a small split an image can be among both. The worse half then counts as the worst."""
    if {one.score for one in worst} & {one.score for one in best}:
        worst = worst[: (len({one.score for one in (*worst, *best)}) + 1) // 2]
    return worst, [one for one in best if one.score not in {other.score for other in worst}]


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
