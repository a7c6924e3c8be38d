"""Answers what fits in memory, for one config at other batch sizes, crops and memory options."""

import gc
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, cached_property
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
    """Memory options, a batch size and a crop, which may or may not fit."""

    arm: MemoryOptions
    batch: int
    crop: Size

    def __str__(self) -> str:
        return f"batch {self.batch} of {self.size}"

    @property
    def size(self) -> str:
        return f"{self.crop[0]}×{self.crop[1]}"

    @property
    def crop_value(self) -> int | list[int]:
        return self.crop[0] if self.crop[0] == self.crop[1] else list(self.crop)


def asked_plan(cfg: Config) -> FitPlan:
    """Reads a config's own plan, with the defaults in place of `auto`."""
    batch = DataConfig.batch if cfg.data.batch == "auto" else cfg.data.batch
    return FitPlan(MemoryOptions.of(cfg), batch, crop_size(cfg.data.crop))


class Planner:
    """Estimates and measures plans for one config, and searches for the largest that fits.

    With train.device=cuda and no GPU, it estimates for a card that is not `present`.
    """

    def __init__(self, cfg: Config, data_set: DataSet) -> None:
        self.data_set, self.spec, self.asked = data_set, model_spec(cfg, data_set), asked_plan(cfg)
        self.present = cfg.train.device != "cuda" or torch.cuda.is_available()
        self.device = pick_device(cfg) if self.present else torch.device("cuda")
        self.precision = "bf16"
        if self.present or cfg.train.precision != "auto":
            self.precision = pick_precision(cfg, self.device)
        self.cfg = replace(cfg, train=replace(cfg.train, precision=self.precision, compile=False))
        self.given_budget = parse_size(cfg.memory.budget) if cfg.memory.budget else None
        average = " their average," if cfg.train.ema else ""
        self.fixed_parts = f"weights,{average} gradients and optimiser state"
        self.notes: list[str] = []  # what the figures leave out
        self.estimator = cache(self._make_estimator)
        self._distributed = dist.is_available() and dist.is_initialized()
        self._layouts: dict[Hashable, Any] = {}

    def budget(self) -> Budget:
        """Returns memory.budget, or else the memory that is free now."""
        if not (self.given_budget or self.present):
            raise UserError(
                "train.device=cuda, but PyTorch sees no GPU whose memory it could read. "
                "Give the card's size, such as memory.budget=11GiB."
            )
        budget = choose_budget(self.device, self.given_budget, self.cfg.fit.reserve_bytes())
        if budget.tensors <= 0:
            raise UserError(f"{budget} leaves nothing: raise memory.budget, or lower fit.reserve.")
        return budget

    def step(self, plan: FitPlan) -> Footprint:
        return self.estimator(plan.arm).step(plan.batch, plan.crop)

    def validation(self, arm: MemoryOptions) -> int:
        """Estimates the peak of validation, which recomputes nothing at any level."""
        size = self.validation_size
        return self.estimator(arm._replace(recompute="none")).validation(size) if size else 0

    def peak(self, plan: FitPlan) -> int:
        return max(self.step(plan).peak_bytes, self.validation(plan.arm))

    def refusal(self, plan: FitPlan) -> str | None:
        """Says why the device would refuse this size however much memory it had, if it would."""
        self.step(plan)
        elements, operator = self.estimator(plan.arm).limited[plan.batch, plan.crop]
        reason = f"CUDA's {operator} takes no tensor of 2³¹ elements"
        return reason if elements > MOST_ELEMENTS else None

    def fits(self, plan: FitPlan, budget: int) -> bool:
        return self.peak(plan) <= budget and not self.refusal(plan)

    def fits_with_ease(self, plan: FitPlan, budget: int) -> bool:
        """Whether a step is far within the budget with no savings, which is quick to tell."""
        if MOST_FIXED + plan.batch * math.prod(plan.crop) * MOST_PER_PIXEL <= budget:
            return True
        plain = plan.arm._replace(inplace=False, lean=False, recompute="none")
        return EASE * self.step(plan._replace(arm=plain)).peak_bytes <= budget

    def largest_batch(
        self, plan: FitPlan, budget: int, most: int = LARGEST_BATCH
    ) -> FitPlan | None:
        """Finds the largest batch that fits at the plan's crop."""
        batches = range(1, most + 1)
        return self._largest(lambda batch: plan._replace(batch=batch), batches, plan.batch, budget)

    def largest_crop(self, plan: FitPlan, budget: int, most: int = LARGEST_CROP) -> FitPlan | None:
        """Finds the largest crop of the plan's proportions. `most` bounds its shorter side."""
        short, long = sorted(plan.crop)

        def with_side(side: int) -> FitPlan:
            other = round(side * long / short / CROP_STEP) * CROP_STEP
            return plan._replace(crop=(side, other) if plan.crop[0] == short else (other, side))

        most = max(SMALLEST_CROP, min(most, LARGEST_CROP * short // long))
        return self._largest(with_side, range(SMALLEST_CROP, most + 1, CROP_STEP), short, budget)

    def _largest(
        self, plan_of: Callable[[int], FitPlan], sizes: range, start: int, budget: int
    ) -> FitPlan | None:
        arm = plan_of(start).arm
        if self.validation(arm) > budget:
            return None
        estimator = self.estimator(arm)
        room = budget - estimator.fixed_bytes  # for the part that grows with the pixels

        def cost(size: int) -> int:
            """The room that a size takes, or its share of CUDA's limit on elements if more."""
            plan = plan_of(size)
            needed = self.step(plan).peak_bytes - estimator.fixed_bytes
            if needed <= room and (reason := self.refusal(plan)):
                note = f"{reason}, so some sizes stop short of the budget."
                self.notes += [] if note in self.notes else [note]
            elements, _ = estimator.limited[plan.batch, plan.crop]
            return max(needed, -(-room * elements // MOST_ELEMENTS))

        found = largest(
            cost, room, sizes, start, lambda n: plan_of(n).batch * math.prod(plan_of(n).crop)
        )
        return plan_of(found) if found else None

    def measure(self, plan: FitPlan) -> Footprint | None:
        """Measures a real step on the device. Returns None if it runs out of memory."""
        footprint, cards = None, [self.device] if self.device.type == "cuda" else []
        with suppress_out_of_memory(), within_the_card(self.device), torch.random.fork_rng(cards):
            footprint = self._real_step(plan)
        gc.collect()
        torch.cuda.empty_cache()
        return footprint

    @cached_property
    def image_scale(self) -> float:
        """The data.image_scale that goes with the config's own crop. Other crops keep it."""
        scale = self.cfg.data.image_scale
        return float(image_scale(self.cfg, self.data_set).value if scale == "auto" else scale)

    @cached_property
    def validation_size(self) -> Size | None:
        """The largest piece that validation predicts at once, judged from a sample."""
        if self.cfg.data.name == "demo":  # its images are crops, which need less than a step
            return None
        sizes = [scaled_size(*size, self.image_scale) for size in image_sizes(self.data_set.val)]
        pieces = [
            (h, w) if h * w <= WHOLE_PIXELS else (min(h, TILE), min(w, TILE)) for h, w in sizes
        ]
        return max(pieces, key=math.prod, default=None)

    @cached_property
    def _pixels(self) -> torch.dtype:
        train = self.data_set.train
        return torch.float32 if len(train) and first_pixel(train).dtype != "uint8" else torch.uint8

    def _config(self, arm: MemoryOptions) -> Config:
        # Never a synchronised norm: one rank plans, and the others would not answer.
        return replace(
            self.cfg,
            bn=replace(self.cfg.bn, name=arm.norm),
            loss=replace(self.cfg.loss, fused=arm.fused),
            memory=replace(self.cfg.memory, lean=arm.lean, recompute=arm.recompute),
        )

    def _make_estimator(self, arm: MemoryOptions) -> Estimator:
        cfg = self._config(arm)
        with torch.random.fork_rng([]):
            try:
                with META:
                    model = make_model(cfg, self.spec)
            except UserError as error:
                make_model(cfg, self.spec)  # raises whatever has nothing to do with shapes
                raise cannot_estimate(error) from error
        return Estimator(
            make_step(cfg, model, self.data_set, META),
            self.device.type,
            pixels=self._pixels,
            accumulate=cfg.train.accumulate,
            distributed=self._distributed,
            layouts=self._layouts,
        )

    def _real_step(self, plan: FitPlan) -> Footprint:
        cfg, spec = self._config(plan.arm), self.spec
        step = make_step(cfg, make_model(cfg, spec), self.data_set, self.device)
        # DDP keeps the gradients allocated, as a second accumulated batch does.
        passes = max(cfg.train.accumulate, 2 if self._distributed else 1)
        sizes = plan.batch, plan.crop, spec.classes, spec.bands
        return measure_step(step, [noise_batch(*sizes, self._pixels) for _ in range(passes)])


def image_sizes(source: Source) -> list[Size]:
    """Reads the sizes of a few images, evenly spread over a split."""
    indices = range(0, len(source), max(1, math.ceil(len(source) / SIZE_SAMPLES)))
    shapes = (source.load_mask(index).shape for index in indices)
    return [(height, width) for height, width in shapes]
