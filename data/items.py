"""A data set from Python: anything with a length whose items are (image, mask)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from leanseg.data.check.leaks import Plan
from leanseg.data.check.report import Report, check
from leanseg.data.check.sample import Split
from leanseg.data.io.arrays import bands_first, mask_of, raster_of
from leanseg.data.io.rasters import ignoring
from leanseg.data.palette import default_colours
from leanseg.data.run_tables import (
    NO_RUN,
    Earlier,
    Entry,
    RunTables,
    saved_again,
    share_of_new,
    split_in,
)
from leanseg.data.source import (
    EVERYTHING,
    IGNORE,
    DataSet,
    Image,
    Mask,
    Raster,
    Source,
    Subset,
    absent_in,
)
from leanseg.errors import UserError
from leanseg.wording import counted


@dataclass(frozen=True)
class Items(Source):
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
        return self.name(index)  # nothing shows when an item changes, so no cache may be read

    def load(self, index: int) -> tuple[Image, Mask]:
        image, mask = self.open(index)
        return image[EVERYTHING], mask

    def open(self, index: int) -> tuple[Raster, Mask]:
        name, (image, mask) = self.name(index), self._pair(index)
        mask = mask_of(mask, name)
        shape = tuple(getattr(image, "shape", ()))
        if shape[:2] != mask.shape == shape[1:]:
            raise UserError(f"{name}: the image {bands_first(shape)}")
        raster = raster_of(image, name)
        fits = mask.shape == raster.shape[:2]  # if not, the check says so
        return raster, ignoring(mask, absent_in(raster)) if fits else mask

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

    def __getstate__(self) -> Any:
        # With plain pickle, a spawned worker could not import a lambda or a notebook's class.
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def check_items(
    train_set: Any,
    val_set: Any,
    classes: Sequence[str] | None,
    val_share: float,
    earlier: Earlier = NO_RUN,
    folds: int | None = None,
    fold: int = 0,
) -> Report:
    """Checks a user's items. Either set may be None. Without `classes`, the masks count them."""
    train, val = _whole(train_set, "train_set"), _whole(val_set, "val_set")
    notes = []
    digests: list[str] = []  # of train_set's items, if it is divided

    def plan(whole: Split) -> Plan:
        draws, blank = item_draws(len(train), val_share), [""] * len(train)
        digests.extend(_digests(whole))
        matched = earlier.match([train.name(index) for index in range(len(train))], digests)
        former = saved_again(earlier.entries, digests, whole)
        splits = [was or split_in(rows) for was, rows in zip(former, matched, strict=True)]
        given = splits if earlier.binding else blank
        share = share_of_new(val_share, earlier.gone(matched))
        return Plan(given, draws, share, blank, splits, None if earlier.binding else folds, fold)

    if classes is None:
        classes = numbered_classes(1 + max(_highest_label(train), _highest_label(val)))
        notes.append(f"The masks have {counted(len(classes), 'class')}. Name them with classes=.")
    colours = default_colours(len(classes))
    data_set = DataSet(train, val, tuple(classes), colours, notes=tuple(notes))
    # In this thread, since the items may share a file handle or a database connection.
    report = check(
        data_set,
        "the data set",
        plan=plan if val_set is None else None,
        fresh=True,
        threads=False,
        seen=lambda split: earlier.seen(_digests(split), [""] * len(split.source), split),
    )
    pixels = report.pixels()
    if pixels[IGNORE] and not pixels[1:IGNORE].any():
        raise UserError(
            f"The masks hold only 0 and {IGNORE}, and {IGNORE} means a pixel to ignore. If it is "
            "the foreground, return mask > 0."
        )
    rows = [
        (train.name(i), own, digests[i], report.sketches[i]) for i, own in enumerate(report.chosen)
    ] or [
        (split.source.name(index), name, sample.digest, split.sketch(index))
        for name, split in report.splits.items()
        for index, sample in split.good.items()
    ]
    entries = [Entry(name, "", split, image_checksum=d, sketch=s) for name, split, d, s in rows]
    kept = {(entry.image_checksum, entry.split) for entry in entries}
    lost = (e for e in earlier.entries if (e.image_checksum, e.split) not in kept)
    tables = RunTables([*entries, *(lost if earlier.binding else ())])
    train, val = (_good(report.splits[name]) for name in ("train", "val"))
    return replace(report, data_set=replace(report.data_set, train=train, val=val, tables=tables))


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


def item_draws(count: int, share: float) -> list[float]:
    """Draws a fixed number for each item. Those whose number is below `share` are held out."""
    if count < 2:
        raise UserError("train_set has one item, so none can be held out. Give a val_set.")
    ranks = np.argsort(np.random.default_rng(0).permutation(count))
    return list((ranks + 0.5) * share / min(max(1, round(share * count)), count - 1))


def _digests(split: Split) -> list[str]:
    return [split.good[i].digest if i in split.good else "" for i in range(len(split.source))]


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
    """The split's good items, with the labels that the check found in each."""
    source, indices = split.source, list(split.good)
    if isinstance(source, Subset):
        indices = [source.indices[index] for index in indices]
        source = source.source
    assert isinstance(source, Items)
    return replace(source, indices=indices, labels=[each.labels for each in split.good.values()])
