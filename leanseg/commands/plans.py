"""A plan is what decides a step's memory: an arm, a batch and a crop."""

from typing import NamedTuple

from leanseg.config.data import DataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.engine.estimate import Size


class Arm(NamedTuple):
    """The keys that change a step's memory, and not its result."""

    inplace: bool
    fused: bool
    lean: bool
    recompute: str

    @classmethod
    def of(cls, cfg: Config) -> "Arm":
        inplace = cfg.bn.name.startswith("inplace")
        return cls(inplace, cfg.loss.fused, cfg.memory.lean, cfg.memory.recompute)

    @property
    def norm(self) -> str:
        return "inplace" if self.inplace else "standard"


ARMS = {
    "stock": Arm(inplace=False, fused=False, lean=False, recompute="none"),
    "in-place": Arm(inplace=True, fused=True, lean=True, recompute="none"),
    "light": Arm(inplace=True, fused=True, lean=True, recompute="light"),
    "max": Arm(inplace=True, fused=True, lean=True, recompute="max"),
}


class Plan(NamedTuple):
    arm: Arm
    batch: int
    crop: Size


def asked_plan(cfg: Config) -> Plan:
    """The config's own plan, with the defaults in place of `auto`."""
    arm = Arm.of(cfg)
    return Plan(
        arm._replace(recompute="none") if arm.recompute == "auto" else arm,
        DataConfig.batch if cfg.data.batch == "auto" else cfg.data.batch,
        crop_size(DataConfig.crop if cfg.data.crop == "auto" else cfg.data.crop),
    )


def crop_value(crop: Size) -> int | list[int]:
    return crop[0] if crop[0] == crop[1] else list(crop)


def describe(plan: Plan) -> str:
    return f"batch {plan.batch} of {plan.crop[0]}×{plan.crop[1]}"
