"""Builds a fused optimiser from the `optim` config, and schedules its learning rate."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from leanseg.choices import OPTIMISERS, SCHEDULES
from leanseg.config.schema import OptimConfig
from leanseg.models.heads.base import classifiers


def lr_scale(optim: OptimConfig, steps: int, done: int, progress: float | None = None) -> float:
    """The share of the peak learning rate after `done` steps: a linear warm-up times the decay."""
    decay = SCHEDULES[optim.schedule](min(1.0, progress or done / steps), optim.power)
    return decay * min(1.0, (done + 1) / (optim.warmup_steps + 1))


def optim_number(optim: OptimConfig, key: str) -> float:
    """Reads a key, with its default for `auto`: an estimate of memory has not settled those."""
    return float(getattr(OptimConfig if getattr(optim, key) == "auto" else optim, key))


def build_optimiser(optim: OptimConfig, model: nn.Module) -> Optimizer:
    """Builds a fused optimiser. Each group's `full_lr` is the peak of its learning rate."""
    lr, gain = optim_number(optim, "lr"), optim_number(optim, "classifier_gain")
    head_lr = lr * optim_number(optim, "head_multiplier")
    rates = {"backbone": lr, "head": head_lr, "classifier": head_lr * gain}
    backbone, decay = getattr(model, "backbone", nn.Module()), optim_number(optim, "layer_decay")
    parts = dict.fromkeys(backbone.parameters(), "backbone")
    # Checkpoints number the state group by group, so an idle group must not appear.
    if gain != 1:
        parts |= {each: "classifier" for layer in classifiers(model) for each in layer.parameters()}
    for weight, count in _layers_after(backbone).items() if decay != 1 else ():
        parts[weight] = f"layer -{count}"
        rates[parts[weight]] = lr * decay**count
    groups: dict[tuple[str, bool], dict[str, Any]] = {}
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        part, decays = parts.get(weight, "head"), weight.ndim > 1  # norms and biases do not decay
        empty = {"params": [], "full_lr": rates[part], "weight_decay": optim.weight_decay * decays}
        groups.setdefault((part, decays), empty)["params"].append(weight)
    optimiser: Optimizer = OPTIMISERS[optim.name](list(groups.values()), optim)
    return optimiser


def _layers_after(backbone: nn.Module) -> dict[nn.Parameter, int]:
    """Counts the layers that follow each weight. A layer is an item of an outermost sequence."""
    starts: list[str] = []
    for name, module in backbone.named_modules():
        is_inner = f"{name}.".startswith(tuple(starts))
        if isinstance(module, nn.Sequential | nn.ModuleList) and not is_inner:
            starts += [f"{name}.{item}.".lstrip(".") for item, _ in module.named_children()]
    begun, layer, depths = 0, None, {}
    for name, weight in backbone.named_parameters():
        own = next(filter(name.startswith, starts), layer)
        begun, layer = begun + (own != layer), own
        depths[weight] = begun
    return {weight: begun - depth for weight, depth in depths.items()}


def sgd(groups: list[dict[str, Any]], optim: OptimConfig) -> Optimizer:
    momentum = optim_number(optim, "momentum")
    return _with_state(SGD(groups, momentum=momentum, fused=True), "momentum_buffer")


def adamw(groups: list[dict[str, Any]], optim: OptimConfig) -> Optimizer:
    betas = optim_number(optim, "momentum"), optim_number(optim, "beta2")
    return _with_state(AdamW(groups, betas=betas, fused=True), "step", "exp_avg", "exp_avg_sq")


def _with_state(optimiser: Optimizer, *names: str) -> Optimizer:
    """Allocates the state now: every step then needs the same memory, and any can be skipped."""
    for weight in (each for group in optimiser.param_groups for each in group["params"]):
        count = torch.zeros((), dtype=torch.float32, device=weight.device)
        state = {name: count if name == "step" else torch.zeros_like(weight) for name in names}
        optimiser.state[weight] = state
    return optimiser
