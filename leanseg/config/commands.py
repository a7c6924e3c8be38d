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
    flip: bool = False
    # Every image is resized to it, before the scales. null: as in training; 0: not at all.
    longer_side: int | None = None
    tile: int | None = None  # null: whole images up to 4 megapixels, then tiles of 1024
    overlap: float = 0.2  # the share of a tile that its neighbour covers too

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
    worst: int = 8  # images to draw
    match: str = "names"  # or ids: how the data's classes are paired with the model's

    def __post_init__(self) -> None:
        self.check("evaluate")
        one_of("evaluate.split", self.split, ("val", "train", "all"))
        between("evaluate.worst", self.worst, 0, 999)
        one_of("evaluate.match", self.match, ("names", "ids"))


@dataclass
class PredictConfig(ViewsConfig):
    overlays: bool = True
    ids: str = "classes"  # or cityscapes: the label ids that its server reads
    overwrite: bool = False  # also replace files that leanseg did not write
    format: str = "png"  # or geotiff
    probabilities: bool = False  # also write each class's
    threshold: float | None = None  # with two classes: the probability that makes the foreground

    def __post_init__(self) -> None:
        self.check("predict")
        one_of("predict.ids", self.ids, ("classes", "cityscapes"))
        one_of("predict.format", self.format, ("png", "geotiff"))
        if self.threshold is not None:
            between("predict.threshold", self.threshold, 0, 1)


@dataclass
class ExportConfig:
    onnx: bool = True  # false writes the state dict alone, which needs no extra packages


@dataclass
class FitConfig:
    # Real steps after the estimate. null: on a GPU, and on a CPU where they take seconds.
    prove: bool | None = None
    reserve: str | None = None  # the part of the budget that tensors leave alone; 0 for none

    def __post_init__(self) -> None:
        self.reserve_bytes()

    def reserve_bytes(self) -> int | None:
        if self.reserve is None:
            return None
        return 0 if self.reserve == "0" else parse_size(self.reserve, "fit.reserve")


@dataclass
class CompareConfig:
    # same_memory adds to each arm but the first NAME_batch and NAME_crop, which are as large as
    # fits in the first arm's memory.
    mode: str = "same_settings"
    # A name, and the overrides that make the arm. With none: standard against in-place.
    arms: dict[str, Any] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    ranks: int = 1  # processes of each run, one a GPU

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
