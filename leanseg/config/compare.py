"""The keys of `leanseg compare`."""

import re
from dataclasses import dataclass, field
from typing import Any

from leanseg.config.values import at_least, one_of
from leanseg.errors import UserError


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
