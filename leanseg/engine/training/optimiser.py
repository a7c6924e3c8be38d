"""The fused optimisers, and the schedule of their rates."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from leanseg.choices import OPTIMISERS, SCHEDULES
from leanseg.config.schema import OptimConfig
from leanseg.models.heads.base import classifiers


@dataclass(frozen=True)
class LrSchedule:
    """A linear warm-up, times the decay that `name` has in SCHEDULES."""

    steps: int
    warmup: int
    power: float
    name: str = "poly"

    def scale(self, done: int) -> float:
        """The share of the full rate for the step that follows `done` steps."""
        decay: float = SCHEDULES[self.name](min(1.0, done / self.steps), self.power)
        return decay * min(1.0, (done + 1) / (self.warmup + 1))


def polynomial(progress: float, power: float) -> float:
    return float((1 - progress) ** power)


def cosine(progress: float, _power: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def constant(_progress: float, _power: float) -> float:
    return 1.0


def optim_number(optim: OptimConfig, key: str) -> float:
    """Reads a key, with its default for `auto`: an estimate of memory has not settled those."""
    return float(getattr(OptimConfig if getattr(optim, key) == "auto" else optim, key))


def make_optimiser(optim: OptimConfig, model: nn.Module) -> Optimizer:
    keys = "lr", "head_multiplier", "weight_decay", "momentum", "classifier_gain", "beta2"
    return build_optimiser(optim.name, model, **{key: optim_number(optim, key) for key in keys})


def build_optimiser(
    name: str,
    model: nn.Module,
    *,
    lr: float,
    head_multiplier: float = 1.0,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
    classifier_gain: float = 1.0,
    beta2: float = 0.999,
) -> Optimizer:
    """Builds a fused optimiser, with one learning rate for `model.backbone` and one for the rest.

    Norms and biases get no weight decay.
    """
    parts = dict.fromkeys(getattr(model, "backbone", nn.Module()).parameters(), "backbone")
    # Checkpoints number the state group by group, so a rate like the head's adds no group.
    if classifier_gain != 1:
        parts |= {each: "classifier" for layer in classifiers(model) for each in layer.parameters()}
    rates = {"backbone": lr, "head": lr * head_multiplier}
    rates["classifier"] = rates["head"] * classifier_gain
    members: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            kind = (parts.get(parameter, "head"), parameter.ndim > 1)
            members.setdefault(kind, []).append(parameter)
    groups = [
        {
            "params": parameters,
            "full_lr": rates[part],
            "weight_decay": weight_decay if decays else 0.0,
            "beta2": beta2,
        }
        for (part, decays), parameters in members.items()
    ]
    if name not in OPTIMISERS:
        raise ValueError(f"unknown optimiser {name!r}: choose one of {', '.join(OPTIMISERS)}")
    optimiser: Optimizer = OPTIMISERS[name](groups, lr, momentum)
    return optimiser


def sgd(groups: list[dict[str, Any]], lr: float, momentum: float) -> Optimizer:
    return _with_state(SGD(groups, lr, momentum=momentum, fused=True), "momentum_buffer")


def adamw(groups: list[dict[str, Any]], lr: float, momentum: float) -> Optimizer:
    groups = [group | {"betas": (momentum, group.get("beta2", 0.999))} for group in groups]
    optimiser = AdamW(groups, lr, fused=True)
    return _with_state(optimiser, "step", "exp_avg", "exp_avg_sq")


def _with_state(optimiser: Optimizer, *names: str) -> Optimizer:
    """Allocates the state now: every step then needs the same memory, and any can be skipped."""
    for parameter in (each for group in optimiser.param_groups for each in group["params"]):
        count = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state = {name: count if name == "step" else torch.zeros_like(parameter) for name in names}
        optimiser.state[parameter] = state
    return optimiser
