"""What fits: estimates, searches and real trials, for variants of one config."""

import gc
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from leanseg.config.data import LARGEST_CROP, DataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.data.io.scaling import scaled_size
from leanseg.data.source import DataSet, Source, first_pixel
from leanseg.engine.device import pick_device, pick_precision
from leanseg.engine.gpu import within_the_card
from leanseg.engine.inference.predictor import TILE, WHOLE_PIXELS
from leanseg.engine.memory.budget import Budget, choose_budget, suppress_out_of_memory
from leanseg.engine.memory.estimate.estimator import (
    Estimator,
    Footprint,
    Size,
    cannot_estimate,
    measure_step,
    noise_batch,
)
from leanseg.engine.memory.estimate.search import largest
from leanseg.engine.memory.estimate.shapes import META, MOST_ELEMENTS
from leanseg.engine.memory.planning.recipe import image_scale
from leanseg.engine.training.model import make_model, model_spec
from leanseg.engine.training.step import make_step
from leanseg.errors import UserError
from leanseg.sizes import GIB, parse_size

CROP_STEP = 16  # whole cells at either output stride
SMALLEST_CROP = 32
LARGEST_BATCH = 65536
SIZE_SAMPLES = 12  # masks read from a split to learn how large its images are
# No network here needs as much, so a run below these sums can skip the estimate.
MOST_FIXED, MOST_PER_PIXEL = 4 * GIB, 32 * 1024
EASE = 1.5  # a budget of this many times the peak without savings needs no closer look


class MemoryOptions(NamedTuple):
    """The keys that change a step's memory, and not its result."""

    inplace: bool
    fused: bool
    lean: bool
    recompute: str

    @classmethod
    def of(cls, cfg: Config) -> "MemoryOptions":
        inplace = cfg.bn.name.startswith("inplace")
        return cls(inplace, cfg.loss.fused, cfg.memory.lean, cfg.memory.level)

    @property
    def norm(self) -> str:
        return "inplace" if self.inplace else "standard"


ARMS = {
    "stock": MemoryOptions(inplace=False, fused=False, lean=False, recompute="none"),
    "in-place": MemoryOptions(inplace=True, fused=True, lean=True, recompute="none"),
    "light": MemoryOptions(inplace=True, fused=True, lean=True, recompute="light"),
    "max": MemoryOptions(inplace=True, fused=True, lean=True, recompute="max"),
}


class FitPlan(NamedTuple):
    arm: MemoryOptions
    batch: int
    crop: Size


def asked_plan(cfg: Config) -> FitPlan:
    """The config's own plan, with the defaults in place of `auto`."""
    return FitPlan(
        MemoryOptions.of(cfg),
        DataConfig.batch if cfg.data.batch == "auto" else cfg.data.batch,
        crop_size(DataConfig.crop if cfg.data.crop == "auto" else cfg.data.crop),
    )


def crop_value(crop: Size) -> int | list[int]:
    return crop[0] if crop[0] == crop[1] else list(crop)


def describe(plan: FitPlan) -> str:
    return f"batch {plan.batch} of {plan.crop[0]}×{plan.crop[1]}"


class Planner:
    """It ignores the config's batch, crop and arm: each question brings its own.

    With train.device=cuda and no GPU, it estimates for a card that is not there.
    """

    def __init__(self, cfg: Config, data_set: DataSet) -> None:
        self.data_set, self.spec = data_set, model_spec(cfg, data_set)
        self.present = cfg.train.device != "cuda" or torch.cuda.is_available()
        self.device = pick_device(cfg) if self.present else torch.device("cuda")
        self.precision = "bf16"
        if self.present or cfg.train.precision != "auto":
            self.precision = pick_precision(cfg, self.device)
        self.cfg = replace(cfg, train=replace(cfg.train, precision=self.precision, compile=False))
        self.notes: list[str] = []  # what the figures leave out
        self._distributed = dist.is_available() and dist.is_initialized()
        self._estimators: dict[MemoryOptions, Estimator] = {}
        self._validations: dict[MemoryOptions, int] = {}
        self._layouts: dict[Hashable, Any] = {}

    @property
    def fixed_parts(self) -> str:
        """What an estimator's `fixed_bytes` counts, in words."""
        average = " their average," if self.cfg.train.ema else ""
        return f"weights,{average} gradients and optimiser state"

    def budget(self) -> Budget:
        """memory.budget, or else the memory that is free now."""
        memory = self.cfg.memory
        given = parse_size(memory.budget) if memory.budget else None
        if given is None and not self.present:
            raise UserError(
                "train.device=cuda, but PyTorch sees no GPU whose memory it could read. "
                "Give the card's size, such as memory.budget=11GiB."
            )
        budget = choose_budget(self.device, given, self.cfg.fit.reserve_bytes())
        if budget.tensors <= 0:
            raise UserError(f"{budget} leaves nothing: raise memory.budget, or lower fit.reserve.")
        return budget

    def estimator(self, arm: MemoryOptions) -> Estimator:
        if arm not in self._estimators:
            cfg = self._config(arm)
            try:
                with META, torch.random.fork_rng([]):
                    model = make_model(cfg, self.spec)
            except UserError as error:
                self._real_model(arm)  # raises whatever has nothing to do with shapes
                raise cannot_estimate(error) from error
            self._estimators[arm] = Estimator(
                make_step(cfg, model, self.data_set, META),
                self.device.type,
                pixels=self._pixels,
                accumulate=cfg.train.accumulate,
                distributed=self._distributed,
                layouts=self._layouts,
            )
        return self._estimators[arm]

    def step(self, plan: FitPlan) -> Footprint:
        return self.estimator(plan.arm).step(plan.batch, plan.crop)

    def validation(self, arm: MemoryOptions) -> int:
        """0 where validation images are crops, which one at a time need less than a step."""
        same = (old for old in self._validations if old._replace(recompute=arm.recompute) == arm)
        arm = next(same, arm)  # recomputation changes nothing in validation
        if arm not in self._validations:
            size = self.validation_size
            self._validations[arm] = self.estimator(arm).validation(size) if size else 0
        return self._validations[arm]

    def peak(self, plan: FitPlan) -> int:
        return max(self.step(plan).peak_bytes, self.validation(plan.arm))

    def refusal(self, plan: FitPlan) -> str | None:
        """Why the device would refuse this size however much memory it had, if it would."""
        elements, operator = self.estimator(plan.arm).limited(plan.batch, plan.crop)
        reason = f"CUDA's {operator} takes no tensor of 2³¹ elements"
        return reason if elements > MOST_ELEMENTS else None

    def fits(self, plan: FitPlan, budget: int) -> bool:
        return self.peak(plan) <= budget and not self.refusal(plan)

    def fits_with_ease(self, plan: FitPlan, budget: int) -> bool:
        """Whether its step is far within the budget with no savings, which is quick to tell."""
        if MOST_FIXED + plan.batch * math.prod(plan.crop) * MOST_PER_PIXEL <= budget:
            return True
        plain = plan.arm._replace(inplace=False, lean=False, recompute="none")
        return EASE * self.step(plan._replace(arm=plain)).peak_bytes <= budget

    def largest_batch(
        self, plan: FitPlan, budget: int, most: int = LARGEST_BATCH
    ) -> FitPlan | None:
        """At the plan's crop. Its batch is only where the search starts."""
        if self.validation(plan.arm) > budget:
            return None
        room = budget - self.estimator(plan.arm).fixed_bytes
        found = largest(
            lambda batch: self._cost(plan._replace(batch=batch), room),
            room,
            range(1, most + 1),
            plan.batch,
        )
        return plan._replace(batch=found) if found else None

    def largest_crop(self, plan: FitPlan, budget: int, most: int = LARGEST_CROP) -> FitPlan | None:
        """At the plan's batch, in the proportions of its crop. `most` bounds the shorter side."""
        if self.validation(plan.arm) > budget:
            return None
        short, long = sorted(plan.crop)

        def crop(side: int) -> Size:
            other = round(side * long / short / CROP_STEP) * CROP_STEP
            return (side, other) if plan.crop[0] == short else (other, side)

        most = max(SMALLEST_CROP, min(most, LARGEST_CROP * short // long))
        room = budget - self.estimator(plan.arm).fixed_bytes
        found = largest(
            lambda side: self._cost(plan._replace(crop=crop(side)), room),
            room,
            range(SMALLEST_CROP, most + 1, CROP_STEP),
            short,
            pixels=lambda side: math.prod(crop(side)),
        )
        return plan._replace(crop=crop(found)) if found else None

    def measure(self, plan: FitPlan) -> Footprint | None:
        """A real step on the device, or None if it ran out of memory."""
        try:
            with suppress_out_of_memory(), within_the_card(self.device):
                return self._measure(plan)
            return None
        finally:
            gc.collect()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    @cached_property
    def image_scale(self) -> float:
        """That of the config's own crop. A plan with another crop has to keep it."""
        scale = self.cfg.data.image_scale
        return image_scale(self.cfg, self.data_set).value if scale == "auto" else float(scale)

    @cached_property
    def validation_size(self) -> Size | None:
        """The largest piece that validation predicts at once, judged from a sample."""
        if self.cfg.data.name == "demo":
            return None
        sizes = [scaled_size(*size, self.image_scale) for size in image_sizes(self.data_set.val)]
        pieces = [
            (h, w) if h * w <= WHOLE_PIXELS else (min(h, TILE), min(w, TILE)) for h, w in sizes
        ]
        return max(pieces, key=math.prod, default=None)

    def _cost(self, plan: FitPlan, room: int) -> int:
        """How much of `room` a plan takes, which is nearly in proportion to its pixels.

        That is its peak above the fixed parts, or its share of CUDA's limit if that is more.
        """
        estimator = self.estimator(plan.arm)
        needed = self.step(plan).peak_bytes - estimator.fixed_bytes
        if needed <= room and (reason := self.refusal(plan)):
            note = f"{reason}, so some sizes stop short of the budget."
            self.notes += [] if note in self.notes else [note]
        elements, _ = estimator.limited(plan.batch, plan.crop)
        return max(needed, -(-room * elements // MOST_ELEMENTS))

    def _config(self, arm: MemoryOptions) -> Config:
        """Never with a synchronised norm: one rank plans, and the others would not answer."""
        return replace(
            self.cfg,
            bn=replace(self.cfg.bn, name=arm.norm),
            loss=replace(self.cfg.loss, fused=arm.fused),
            memory=replace(self.cfg.memory, lean=arm.lean, recompute=arm.recompute),
        )

    def _measure(self, plan: FitPlan) -> Footprint:
        cfg, spec = self._config(plan.arm), self.spec
        # DDP keeps the gradients allocated, as a second accumulated batch does.
        passes = max(cfg.train.accumulate, 2 if self._distributed else 1)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            step = make_step(cfg, self._real_model(plan.arm), self.data_set, self.device)
            batches = [
                noise_batch(plan.batch, plan.crop, spec.classes, spec.bands, self._pixels)
                for _ in range(passes)
            ]
            return measure_step(step, batches)

    @cached_property
    def _pixels(self) -> torch.dtype:
        train = self.data_set.train
        deep = len(train) and first_pixel(train).dtype != "uint8"
        return torch.float32 if deep else torch.uint8

    def _real_model(self, arm: MemoryOptions) -> torch.nn.Module:
        with torch.random.fork_rng([]):
            return make_model(self._config(arm), self.spec)


def image_sizes(source: Source) -> list[Size]:
    """Of a few images, evenly spread over the split."""
    indices = range(0, len(source), max(1, math.ceil(len(source) / SIZE_SAMPLES)))
    shapes = (source.load_mask(index).shape for index in indices)
    return [(height, width) for height, width in shapes]
