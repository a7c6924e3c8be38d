"""How an image is shown to a trained model: the keys that `predict` and `evaluate` share."""

from dataclasses import dataclass, field

from leanseg.config.values import between
from leanseg.errors import UserError


@dataclass
class ViewsConfig:
    scales: list[float] = field(default_factory=lambda: [1.0])
    flip: bool = False
    longer_side: int | None = None  # every image is resized to it, before the scales
    tile: int | None = None  # null: whole images up to 4 megapixels, then tiles of 1024
    overlap: float = 0.2  # the share of a tile that its neighbour covers too

    def check(self, section: str) -> None:
        if not self.scales or not all(
            isinstance(scale, float | int) and 0.01 <= scale <= 8 for scale in self.scales
        ):
            raise UserError(
                f"{section}.scales={self.scales} makes no sense: give factors from 0.01 to 8, "
                f"as in {section}.scales=[0.75,1,1.25]."
            )
        if self.longer_side is not None:
            between(f"{section}.longer_side", self.longer_side, 16, 65536)
        if self.tile is not None:
            between(f"{section}.tile", self.tile, 64, 65536)
        between(f"{section}.overlap", self.overlap, 0, 0.75)
