"""The keys of the commands other than `train`."""

import re
from dataclasses import dataclass, field
from typing import Any

from leanseg.config.values import at_least, between, one_of
from leanseg.errors import UserError
from leanseg.sizes import parse_size


@dataclass
class ViewsConfig:
    scales: list[float] = field(default_factory=lambda: [1.0])
    """The scales to predict at, such as `[0.75,1,1.25]`. The probabilities are averaged."""
    flip: bool = False
    """Adds the mirror image at each scale."""
    longer_side: int | None = None
    """Resizes to this first, in place of the size recorded in training; 0 does not resize."""
    tile: int | None = None
    """A tile's side, rounded up to a multiple of 32. By default 1024, above 4.2 megapixels."""
    overlap: float = 0.2
    """The least share of a tile that its neighbour covers too."""
    check_units: bool = True
    """Refuses an image whose values are far from those of the training images."""

    def check(self, section: str = "") -> None:
        prefix = section and f"{section}."
        if not self.scales or not all(
            isinstance(scale, float | int) and 0.01 <= scale <= 8 for scale in self.scales
        ):
            raise UserError(
                f"{prefix}scales={self.scales} makes no sense: give factors from 0.01 to 8, "
                f"as in {prefix}scales=[0.75,1,1.25]."
            )
        if self.longer_side:
            between(f"{prefix}longer_side", self.longer_side, 16, 65536)
        if self.tile is not None:
            between(f"{prefix}tile", self.tile, 64, 65536)
        between(f"{prefix}overlap", self.overlap, 0, 0.75)


@dataclass
class EvaluateConfig(ViewsConfig):
    split: str = "val"
    """The split to score: `val`, `test`, `train`, or `all` for a held-out folder without splits."""
    worst: int = 8
    """How many of the worst images to draw."""
    match: str = "names"
    """Pairs the data's classes with the model's by `names` or by `ids`."""

    def __post_init__(self) -> None:
        self.check("evaluate")
        one_of("evaluate.split", self.split, ("val", "test", "train", "all"))
        between("evaluate.worst", self.worst, 0, 999)
        one_of("evaluate.match", self.match, ("names", "ids"))


@dataclass
class PredictConfig(ViewsConfig):
    overlays: bool = True
    """Writes each mask over its image too. `false` writes the masks alone."""
    ids: str = "classes"
    """The values in the masks: `classes`, or `cityscapes` for the label ids that its server
    reads."""
    overwrite: bool = False
    """Replaces any file but an input, even a corrected mask. An unchanged prediction of the same
    image is always replaced."""
    format: str = "png"
    """The masks' format: `png`, or `geotiff` with the image's coordinates, for maps of any size."""
    probabilities: bool = False
    """Also writes each class's probability."""
    threshold: float | None = None
    """With two classes: the probability above which a pixel is of the second."""

    def __post_init__(self) -> None:
        self.check("predict")
        one_of("predict.ids", self.ids, ("classes", "cityscapes"))
        one_of("predict.format", self.format, ("png", "geotiff"))
        if self.threshold is not None:
            between("predict.threshold", self.threshold, 0, 1)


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
class CompareConfig:
    mode: str = "same_settings"
    """What the arms share: `same_settings`, or `same_memory`, which adds `NAME_batch` and
    `NAME_crop` for each arm but the first: the largest estimated to fit in the first arm's peak."""
    arms: dict[str, Any] = field(default_factory=dict)
    """Each arm's overrides, as in `compare.arms.stock='bn=standard loss.fused=false'`. By default,
    standard against in-place."""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    """The seeds that each arm trains with. With one seed, batch size and crop, arms share their
    first weights and samples."""
    ranks: int = 1
    """Processes of each run, one a GPU, on this machine."""

    def __post_init__(self) -> None:
        one_of("compare.mode", self.mode, ("same_settings", "same_memory"))
        at_least("compare.ranks", self.ranks, 1)
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError(
                f"compare.seeds={self.seeds} makes no sense: list each seed once, "
                "as in compare.seeds=[0,1,2]."
            )
        for name, overrides in self.arms.items():
            # The name becomes a folder's, also where the file system ignores case.
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or not isinstance(overrides, str):
                raise UserError(
                    f"compare.arms.{name}={overrides} makes no sense: use a name of small letters, "
                    "digits and _, and its settings in one piece, as in "
                    "compare.arms.stock='bn=standard loss.fused=false'."
                )
        if len(self.arms) == 1:
            raise UserError(
                "compare.arms has one arm, and nothing to compare it with. Put another before it, "
                "such as compare.arms.standard=bn=standard."
            )
