"""The user's settings for reading an export."""

from collections.abc import Sequence
from dataclasses import dataclass

from leanseg.data.custom.classes.table import Table


@dataclass(frozen=True)
class Options:
    """The keys of data=custom, which docs/keys.md explains. The defaults leave all to be found."""

    layout: str = "auto"
    images: str | None = None
    masks: str | None = None
    mask_suffix: str | None = None
    classes: str | Sequence[object] | Table | None = None  # a Table is one format's part of one
    first_value: int | None = None
    mask_values: str = "auto"
    ignore: Sequence[object] = ()
    unlabelled: str = "auto"
    tolerance: int = 8
    soft_edges: bool = False
    rotate_masks: bool = False
    train: str | Sequence[str] | None = None
    val: str | Sequence[str] | None = None
    val_share: float = 0.2
    folds: int | None = None
    fold: int = 0
    bands: Sequence[int] | None = None
    longer_side: int | None = None
    antialias: bool = False
    pairs: str | None = None
    encoding: str | None = None
    resize_masks: bool = False
    no_data: float | None = None
    label_field: str | None = None
