"""The keys of data=custom. Each overrides something that is otherwise worked out from the files."""

from dataclasses import dataclass, field
from typing import Any

from leanseg.config.data import DataConfig
from leanseg.config.values import between, one_of
from leanseg.errors import UserError


@dataclass
class CustomDataConfig(DataConfig):
    layout: str = "auto"
    images: str | None = None  # a folder or a pattern, from data.root
    masks: str | None = None  # the same, for masks or annotation files
    mask_suffix: str | None = None  # how the masks' names end, before the extension
    classes: Any = None  # a table's file, a list of names, or none
    first_value: int | None = None  # the mask value of the first class
    mask_values: str = "auto"
    ignore: Any = field(default_factory=list)  # class names, mask values or colours
    unlabelled: str = "auto"  # pixels outside every polygon, or a 0 that the table leaves out
    tolerance: int = 8  # levels by which a colour may miss the table
    soft_edges: bool = False
    rotate_masks: bool = False
    train: str | None = None  # a split's name, a folder, a pattern or a list's file
    val: str | None = None
    val_share: float = 0.2  # of the training pairs, when there is no validation split
    mean: list[float] | None = None  # one a band, in the images' own units
    std: list[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("data.layout", self.layout, ("auto", "masks", "coco", "labelme", "yolo"))
        one_of("data.mask_values", self.mask_values, ("auto", "indices", "colours", "binary"))
        one_of("data.unlabelled", self.unlabelled, ("auto", "background", "ignore"))
        between("data.tolerance", self.tolerance, 0, 127)
        between("data.val_share", self.val_share, 0.001, 0.9)
        if not isinstance(self.ignore, list):
            self.ignore = [] if self.ignore is None else [self.ignore]
        if not isinstance(self.classes, str | list | None) or self.classes == []:
            raise UserError(
                f"data.classes={self.classes} makes no sense: use a table's file, "
                "or a list of names such as data.classes=[background,road]."
            )
        if self.std is not None and not all(value > 0 for value in self.std):
            raise UserError(f"data.std={self.std} makes no sense: use numbers above 0.")
