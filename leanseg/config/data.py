"""The `data` group: where the images are, and how they become training crops."""

from configparser import ConfigParser
from dataclasses import dataclass, field
from typing import Any

from leanseg.choices import DATA_SETS, FORMATS
from leanseg.config.values import Section, choice, count, no_sense, number
from leanseg.errors import UserError

SMALLEST_CROP, LARGEST_CROP = 16, 16384  # the least is one cell at output stride 16
CUSTOM_SCALE = (0.75, 1.5)  # data.scale in configs/data/custom.yaml
# Keys that only some data sets read. Elsewhere they are refused, so that none is silently idle.
OWNERS = {entry.key: [name] for name, entry in DATA_SETS.items() if entry and entry.key}
OWNERS |= {"longer_side": ["vistas", "custom"], "antialias": ["custom"]}


@dataclass
class DataConfig(Section):
    prefix = "data."
    name: str = choice("demo", DATA_SETS)
    """The data set: generated (`demo`), public, or your own (`custom`)."""
    root: str | None = None
    """The data's folder; `datasets/NAME` for a public one."""
    download: bool = False
    """Fetches the missing parts of a public data set."""
    skip_bad: bool = False
    """Leaves out the pairs that the check rejects."""

    crop: Any = 512
    """The size of a training crop: a side, `[height,width]`, `auto` for the largest that fits, or
    `null` for one that suits the images and the device."""
    batch: Any = count(8, 1, auto=True)
    """The batch size of each process, or `auto`."""
    workers: Any = count("auto", 0, auto=True)
    """Loader processes for each rank. `auto` is one a core on a GPU, up to 16, and one for four
    cores on a CPU, within quotas and shared memory."""
    cache: Any = "auto"
    """Keeps decoded images on disk. `auto` does so where decoding is the limit."""

    scale: list[float] = field(default_factory=lambda: [0.5, 2.0])
    """The range of each crop's random scale."""
    augment: Any = field(default_factory=list)
    """A list of albumentations transforms, or `auto`."""
    class_uniform: float = number(0.0, 0, 1)
    """The share of crops that are placed to contain a randomly chosen class."""
    max_class_share: float = number(1.0, 0.1, 1)
    """A crop is placed again, up to ten times, while one class fills more of it."""

    val_split: str = choice("val", ("val", "test"))
    """CamVid: `val` or `test`."""
    coarse: bool = False
    """Cityscapes: also trains on `train_extra`, with its coarse labels."""
    sbd: bool | None = None
    """VOC: also trains on SBD's labels. By default, if they are there."""
    things: bool = False
    """COCO-Stuff: 171 classes, in place of the stuff challenge's 92."""
    longer_side: int | None = count(None, SMALLEST_CROP, LARGEST_CROP)
    """`custom` and `vistas`: every pair is first scaled to this, and scored at that size."""
    image_scale: Any = number(1.0, 0.05, 4, auto=True)
    """The network sees every image scaled by this, from 0.05 to 4, in prediction too; or `auto`.
    Scores are against the full masks. It excludes `data.longer_side`."""
    antialias: bool = False
    """`custom`: scales images with Pillow's bilinear filter, which blurs more as it shrinks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        crop_size(self.crop)
        if self.augment != "auto" and not isinstance(self.augment, list):
            raise no_sense("data.augment", self.augment, "auto, or a list in square brackets")
        self.cache = ConfigParser.BOOLEAN_STATES.get(str(self.cache).lower(), self.cache)
        if self.cache != "auto" and not isinstance(self.cache, bool):
            raise no_sense("data.cache", self.cache, "auto, true or false")
        if len(self.scale) != 2 or not 0.01 <= self.scale[0] <= self.scale[1] <= 100:
            wanted = "the least and the greatest factor, from 0.01 to 100, as in data.scale=[0.5,2]"
            raise no_sense("data.scale", self.scale, wanted)
        for key, owners in OWNERS.items():
            if self.name not in owners and getattr(self, key) != getattr(DataConfig, key):
                names = " or ".join(owners)
                raise UserError(f"data.{key} is for data={names}, not data={self.name}: remove it.")
        if self.name == "demo" and self.root is not None:
            raise UserError(
                "data.root is set, but data=demo is generated and reads no files. "
                "Add data=custom, or the data set's name, such as data=camvid."
            )


def crop_size(crop: Any) -> tuple[int, int]:
    """Returns the crop's height and width, from a side or from a pair.

    Until a crop has been chosen, a usual one stands in, so that the data can be opened.
    """
    crop = DataConfig.crop if crop in ("auto", None) else crop
    sides = list(crop) if isinstance(crop, list | tuple) else [crop, crop]
    if len(sides) != 2 or not all(
        type(side) is int and SMALLEST_CROP <= side <= LARGEST_CROP for side in sides
    ):
        raise UserError(
            f"data.crop={crop} makes no sense: use a side from {SMALLEST_CROP} to {LARGEST_CROP} "
            "as in data.crop=512, a height and width as in data.crop=[512,1024], or data.crop=auto."
        )
    return sides[0], sides[1]


def _places(key: str, given: Any) -> str | list[str] | None:
    """Reads one place or a list of them as text, since a folder may be called 2024."""
    if given is None:
        return None
    items = given if isinstance(given, list) else [given]
    if not items or any(isinstance(item, list | dict) for item in items):
        raise no_sense(key, given, f"a folder, or several: {key}=[east,west]")
    return list(map(str, items)) if isinstance(given, list) else str(given)


@dataclass
class CustomDataConfig(DataConfig):
    layout: str = choice("auto", ("auto", *FORMATS))
    """The format of the labels."""
    images: str | None = None
    """The images: a folder, file or pattern, from `data.root`. A pattern matches at any depth."""
    masks: str | None = None
    """The masks or annotation files, given as for `data.images`."""
    mask_suffix: str | None = None
    """How the masks' names end, such as `_1stHO`; `none` for the image's own name."""
    classes: Any = None
    """The classes: a table's file, `[background,road]`, `[background:0,road:128]`, or `none`."""
    first_value: int | None = None
    """The mask value or YOLO class of the table's first row; -1 if it is a title."""
    mask_values: str = choice("auto", ("auto", "indices", "colours", "binary"))
    """What masks hold: `indices`, `colours`, or `binary`, where all but 0 is the foreground."""
    ignore: Any = field(default_factory=list)
    """Class names, mask values or colours to leave out: `[Void,11,'#e0e0c0']`."""
    unlabelled: str = choice("auto", ("auto", "background", "ignore"))
    """What becomes of pixels outside every shape, or of a 0 that no table lists: `background` or
    `ignore`."""
    tolerance: int = count(8, 0, 127)
    """Levels by which a colour may miss the table's."""
    soft_edges: bool = False
    """Treats lossless masks as JPEG ones, when resizing has blended their edges."""
    rotate_masks: bool = False
    """Turns labels by their image's EXIF orientation too."""
    train: Any = None
    """The training images: a split's name, a folder, a pattern or a list's file; or several."""
    val: Any = None
    """The validation images, given as for `data.train`."""
    val_share: float = number(0.2, 0.001, 0.9)
    """The share that is held out when there is no validation split."""
    folds: int | None = count(None, 2, 100)
    """Cross-validation: divides train and val into this many folds, with groups kept whole."""
    fold: int = count(0, 0)
    """The fold that is val, from 0. `--multirun data.fold=0,1,2` runs several."""
    splits_of: str | None = None
    """A run's folder, whose splits decide what is held out."""
    mean: list[float] | None = None
    """The mean of each chosen band, in the images' units."""
    std: list[float] | None = None
    """The standard deviation of each chosen band, in the images' units."""
    bands: Any = None
    """The bands to read, counted from 1, such as `[4,3,2]`. Alpha is a band, and 8-bit grey is
    RGB."""
    pairs: str | None = None
    """A table with the columns `image` and `mask`, in place of pairing by name."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as `cp1252` or `gbk`."""
    resize_masks: bool = False
    """Scales a mask of the same proportions to its image."""
    no_data: float | None = None
    """The value of pixels without data, in images whose files do not declare one."""
    label_field: str | None = None
    """The property that holds the class in vector labels. With `none`, all are of one class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.ignore, list):
            self.ignore = [] if self.ignore is None else [self.ignore]
        if not isinstance(self.classes, str | list | None) or self.classes == []:
            wanted = "a table's file, or a list of names such as data.classes=[background,road]"
            raise no_sense("data.classes", self.classes, wanted)
        self.train, self.val = _places("data.train", self.train), _places("data.val", self.val)
        if self.fold >= (self.folds or 1):
            wanted = "a fold from 0 to one below data.folds, as in data.folds=5 data.fold=4"
            raise no_sense("data.fold", self.fold, wanted)
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise no_sense("data.encoding", self.encoding, "a name such as cp1252 or gbk") from None
        if self.bands is not None:
            self.bands = list(self.bands) if isinstance(self.bands, list | tuple) else [self.bands]
            if not self.bands or not all(type(band) is int and band >= 1 for band in self.bands):
                wanted = "band numbers, counted from 1, as in data.bands=[4,3,2]"
                raise no_sense("data.bands", self.bands, wanted)
        if self.std is not None and not all(value > 0 for value in self.std):
            raise no_sense("data.std", self.std, "numbers above 0")
