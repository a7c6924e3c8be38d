"""The keys of `leanseg evaluate`."""

from dataclasses import dataclass

from leanseg.config.values import between, one_of
from leanseg.config.views import ViewsConfig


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
