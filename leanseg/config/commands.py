"""The keys of the commands other than `train`."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from leanseg.config.values import Section, choice, count, no_sense, number
from leanseg.errors import UserError
from leanseg.sizes import parse_size

POLYGON_FORMATS = ("labelme", "coco", "geojson")


class PixelSize(NamedTuple):
    side: float
    unit: str


def parse_pixel_size(text: object, key: str) -> PixelSize | None:
    if text is None:
        return None
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?) *([^\W\d_]+)", str(text).strip())
    if not found or not float(found[1]):
        raise no_sense(key, text, f"a pixel's side and its unit, as in {key}=0.25um")
    return PixelSize(float(found[1]), found[2])


@dataclass
class ViewsConfig(Section):
    """How a model sees an image when it predicts: the keys that evaluate and predict share."""

    scales: list[float] = field(default_factory=lambda: [1.0])
    """The scales to predict at, such as `[0.75,1,1.25]`. The probabilities are averaged."""
    flip: bool = False
    """Adds the mirror image at each scale."""
    longer_side: int | None = count(None, 0, 65536)
    """Resizes to this first, in place of the size recorded in training; 0 does not resize."""
    tile: int | None = count(None, 64, 65536)
    """A tile's side, rounded up to a multiple of 32. By default 1024, above 4.2 megapixels."""
    overlap: float = number(0.2, 0, 0.75)
    """The least share of a tile that its neighbour covers too."""
    check_units: bool = True
    """Refuses an image whose values are far from those of the training images."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.scales or not all(
            isinstance(scale, float | int) and 0.01 <= scale <= 8 for scale in self.scales
        ):
            wanted = f"factors from 0.01 to 8, as in {self.prefix}scales=[0.75,1,1.25]"
            raise no_sense(f"{self.prefix}scales", self.scales, wanted)
        if self.longer_side and self.longer_side < 16:
            raise no_sense(f"{self.prefix}longer_side", self.longer_side, "0, or 16 or more")


@dataclass
class EvaluateConfig(ViewsConfig):
    prefix = "evaluate."
    split: str = choice("val", ("val", "test", "train", "all"))
    """The split to score: `val`, `test`, `train`, or `all` for a held-out folder without splits."""
    worst: int = count(8, 0, 999)
    """How many of the worst images to draw."""
    match: str = choice("names", ("names", "ids"))
    """Pairs the data's classes with the model's by `names` or by `ids`."""


@dataclass
class PredictConfig(ViewsConfig):
    prefix = "predict."
    overlays: bool = True
    """Writes each mask over its image too."""
    ids: str = choice("classes", ("classes", "cityscapes"))
    """The values in the masks: `classes`, or `cityscapes` for the label ids that its server
    reads."""
    overwrite: bool = False
    """Replaces any file but an input, even a corrected mask."""
    format: str = choice("png", ("png", "geotiff", *POLYGON_FORMATS))
    """The masks' format: `png`, or `geotiff` with the image's coordinates, for maps of any size.
    `labelme`, `coco` and `geojson` write polygons."""
    probabilities: bool = False
    """Also writes each class's probability."""
    threshold: float | None = number(None, 0, 1)
    """With two classes: the probability above which a pixel is of the second."""
    min_area: int = count(0, 0)
    """Objects and holes of fewer pixels take the class around them."""
    pixel_size: str | None = None
    """A pixel's side and its unit, such as `0.25um`, for areas. A map has its own."""
    objects: bool = False
    """Also writes objects.csv, with a row for each object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size()
        if self.ids != "classes" and self.format in POLYGON_FORMATS:
            raise no_sense("predict.ids", self.ids, "predict.format=png, since polygons have names")

    def size(self) -> PixelSize | None:
        return parse_pixel_size(self.pixel_size, "predict.pixel_size")


@dataclass
class ExportConfig:
    onnx: bool = True
    """Writes the ONNX file. `false` writes the state dicts alone, and needs no extra."""


@dataclass
class FitConfig:
    prove: bool | None = None
    """Checks the answers with real steps. By default all on CUDA; on a CPU, those with activations
    under 1 GiB, or else one small step."""
    reserve: str | None = None
    """An allowance for what is not a tensor. CUDA: 5%, plus 512 MiB of a given budget. CPU: 20% of
    free memory plus 512 MiB, and none of a given budget."""

    def __post_init__(self) -> None:
        self.reserve_bytes()

    def reserve_bytes(self) -> int | None:
        if self.reserve is None:
            return None
        return 0 if self.reserve == "0" else parse_size(self.reserve, "fit.reserve")


@dataclass
class CompareConfig(Section):
    prefix = "compare."
    mode: str = choice("same_settings", ("same_settings", "same_memory"))
    """What the arms share: `same_settings`, or `same_memory`, which adds `NAME_batch` and
    `NAME_crop` for each arm but the first: the largest estimated to fit in the first arm's peak."""
    arms: dict[str, Any] = field(default_factory=dict)
    """Each arm's overrides, as in `compare.arms.stock='bn=standard loss.fused=false'`. By default,
    standard against in-place."""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    """The seeds that each arm trains with."""
    ranks: int = count(1, 1)
    """Processes of each run, one a GPU, on this machine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise no_sense("compare.seeds", self.seeds, "each seed once, as in [0,1,2]")
        for name, overrides in self.arms.items():
            # The name becomes a folder's, also where the file system ignores case.
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or not isinstance(overrides, str):
                wanted = "a name of small letters, digits and _, and its settings in one piece"
                example = "compare.arms.stock='bn=standard loss.fused=false'"
                raise no_sense(f"compare.arms.{name}", overrides, f"{wanted}, as in {example}")
        if len(self.arms) == 1:
            raise UserError(
                "compare.arms has one arm, and nothing to compare it with. Put another before it, "
                "such as compare.arms.standard=bn=standard."
            )
