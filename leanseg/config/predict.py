"""The keys of `leanseg predict`."""

from dataclasses import dataclass

from leanseg.config.values import one_of
from leanseg.config.views import ViewsConfig


@dataclass
class PredictConfig(ViewsConfig):
    overlays: bool = True
    ids: str = "classes"  # or cityscapes: the label ids that its server reads
    overwrite: bool = False  # also replace files that leanseg did not write

    def __post_init__(self) -> None:
        self.check("predict")
        one_of("predict.ids", self.ids, ("classes", "cityscapes"))
