"""A data set from Python: anything with a length whose items are (image, mask)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from leanseg.data.check.problems import counted
from leanseg.data.check.report import Report, check
from leanseg.data.check.split import Split
from leanseg.data.io.arrays import bands_first, image_of, mask_of
from leanseg.data.palette import default_colours
from leanseg.data.source import IGNORE, DataSet, Image, Mask
from leanseg.errors import UserError


@dataclass(frozen=True)
class Items:
    """Some or all of a user's items, as a split."""

    items: Any
    title: str  # the argument's name
    indices: Sequence[int]
    labels: Sequence[Sequence[int]] | None = None  # of each item, once the check has seen them

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return f"{self.title}[{self.indices[index]}]"

    def fingerprint(self, index: int) -> str:
        """Nothing shows when an item changes, so no cache may be read for these."""
        return self.name(index)

    def load(self, index: int) -> tuple[Image, Mask]:
        name, (image, mask) = self.name(index), self._pair(index)
        mask = mask_of(mask, name)
        shape = tuple(getattr(image, "shape", ()))
        if shape[:2] != mask.shape == shape[1:]:
            raise UserError(f"{name}: the image {bands_first(shape)}")
        return image_of(image, name), mask

    def load_mask(self, index: int) -> Mask:
        return mask_of(self._pair(index)[1], self.name(index))

    def _pair(self, index: int) -> tuple[Any, Any]:
        try:
            item = self.items[self.indices[index]]
        except OSError as error:  # a bad file; any other error is a bug, and keeps its traceback
            raise UserError(f"{self.name(index)}: cannot be read ({error}).") from error
        except Exception as error:
            error.add_note(f"leanseg was reading {self.name(index)}.")
            raise
        if isinstance(item, Mapping) and {"image", "mask"} <= item.keys():  # albumentations' form
            return item["image"], item["mask"]
        if not isinstance(item, tuple | list) or len(item) != 2:
            size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            raise UserError(
                f"{self.name(index)}: is a {type(item).__name__}{size}. Return (image, mask)."
            )
        return item[0], item[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot import a lambda, or a class from a notebook's cell."""
        return _from_pickle, (cloudpickle.dumps(vars(self)),)


def _from_pickle(fields: bytes) -> Items:
    return Items(**cloudpickle.loads(fields))


def check_items(
    train_set: Any, val_set: Any, classes: Sequence[str] | None, val_share: float
) -> Report:
    """Either set may be None. Without `classes`, their number is read from the masks."""
    train, val = _whole(train_set, "train_set"), _whole(val_set, "val_set")
    notes = []
    if val_set is None:
        train, val = _held_out(train, val_share)
        notes.append(
            f"With no val_set, {counted(len(val), 'item')} of train_set are held out at random "
            "(data.val_share). If items are related, such as tiles of one scene, give a val_set."
        )
    if classes is None:
        classes = numbered_classes(1 + max(_highest_label(train), _highest_label(val)))
        notes.append(f"The masks have {counted(len(classes), 'class')}. Name them with classes=.")
    colours = default_colours(len(classes))
    data_set = DataSet(train, val, tuple(classes), colours, notes=tuple(notes))
    # In this thread, since the items may share a file handle or a database connection.
    report = check(data_set, "the data set", fresh=True, threads=False)
    train, val = (_good(report.splits[name]) for name in ("train", "val"))
    pixels = report.pixels()
    if pixels[IGNORE] and not pixels[1:IGNORE].any():
        raise UserError(
            f"The masks hold only 0 and {IGNORE}, and {IGNORE} means a pixel to ignore. If it is "
            "the foreground, return mask > 0."
        )
    return replace(report, data_set=replace(report.data_set, train=train, val=val))


def numbered_classes(count: int) -> list[str]:
    return [f"class_{label}" for label in range(count)]


def _whole(items: Any, title: str) -> Items:
    if items is None:
        return Items((), title, ())
    if isinstance(items, str | bytes) or not all(
        hasattr(items, method) for method in ("__len__", "__getitem__")
    ):
        raise UserError(
            f"{title} is a {type(items).__name__}. Give something with a length whose items are "
            "(image, mask), such as a list or a Dataset. A folder goes in data.root=."
        )
    if not len(items):
        raise UserError(f"{title} is empty. Give it at least one (image, mask).")
    return Items(items, title, range(len(items)))


def _held_out(whole: Items, share: float) -> tuple[Items, Items]:
    """The same for every seed, so that runs can be compared."""
    if len(whole) < 2:
        raise UserError("train_set has one item, so none can be held out. Give a val_set.")
    order = np.random.default_rng(0).permutation(len(whole)).tolist()
    count = min(max(1, round(share * len(whole))), len(whole) - 1)
    train, val = (replace(whole, indices=sorted(part)) for part in (order[count:], order[:count]))
    return train, val


def _highest_label(source: Items) -> int:
    highest = 0
    for index in range(len(source)):
        try:
            mask = source.load_mask(index)
        except UserError:  # the check reports it
            continue
        highest = max(highest, int(mask.max(initial=0, where=mask != IGNORE)))
    return highest


def _good(split: Split) -> Items:
    source = split.source
    assert isinstance(source, Items)
    indices = [source.indices[index] for index in split.good]
    return replace(source, indices=indices, labels=[each.labels for each in split.good.values()])
