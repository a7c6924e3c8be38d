"""The keys of `leanseg fit`, which data.batch, data.crop and memory.recompute = auto share."""

from dataclasses import dataclass

from leanseg.engine.sizes import parse_size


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
