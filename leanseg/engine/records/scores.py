"""The scores that a validation gives, and the one of them that chooses the best weights."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from leanseg.data.io.text import fold
from leanseg.errors import UserError
from leanseg.wording import printable, some

ByClass = dict[str, float | None]  # None stands for 0 / 0

# Keys of summary.json, with their titles. A validation's record has val_ before each.
MEANS = {"miou": "mIoU", "dice": "mean Dice"}
BY_CLASS = {
    "class_iou": "IoU",
    "class_dice": "Dice",
    "class_precision": "precision",
    "class_recall": "recall",
}


@dataclass(frozen=True)
class Monitor:
    """The score that chooses the best weights: a mean over the classes, or one class's IoU."""

    name: str = "miou"  # as a summary records it; `among` makes the same monitor of it
    of_class: str | None = None

    @classmethod
    def among(cls, classes: Iterable[str], name: str) -> Self:
        """Reads train.monitor. An exact name wins; failing that, case and spacing do not count."""
        if name in MEANS:
            return cls(name)
        classes = list(classes)
        found = [name] if name in classes else [c for c in classes if fold(c) == fold(name)]
        if len(found) == 1:  # a class called "dice" is reached as "Dice", and has to stay so
            return cls(name if found[0] in MEANS else found[0], found[0])
        if not found and fold(name) in MEANS:
            return cls(fold(name))
        known = {fold(choice): choice for choice in (*MEANS, *classes)}
        close = found or [known[key] for key in difflib.get_close_matches(fold(name), known, 1)]
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        fault = f"train.monitor={name} is not miou, dice or the name of one class.{hint}"
        raise UserError(printable(f"{fault} The classes are {some(classes, 24)}."))

    @property
    def title(self) -> str:
        return MEANS[self.name] if self.of_class is None else f"IoU of {short_name(self.of_class)}"

    def of(self, scores: Mapping[str, Any], prefix: str = "") -> float:
        """Picks this score. It is 0 for a class that is neither labelled nor predicted."""
        if self.of_class is None:
            return float(scores[prefix + self.name])
        return float(scores[f"{prefix}class_iou"][self.of_class] or 0)

    def of_record(self, record: Mapping[str, Any]) -> float:
        return self.of(record, "val_")


MIOU = Monitor()


def mean_of(scores: Iterable[float | None]) -> float:
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known else 0.0


def dice_of(iou: float | None) -> float | None:
    return None if iou is None else 2 * iou / (1 + iou)


def short_name(name: str, most: int = 40) -> str:
    name = printable(name)
    return name if len(name) <= most else name[: most - 1] + "…"
