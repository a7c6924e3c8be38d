"""The fused optimisers, and the schedule of their rates."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer


@dataclass(frozen=True)
class LrSchedule:
    """Polynomial decay, with a linear warm-up."""

    steps: int
    warmup: int
    power: float

    def scale(self, done: int) -> float:
        """The share of the full rate for the step that follows `done` steps."""
        decay: float = max(0.0, 1 - done / self.steps) ** self.power
        return decay * min(1.0, (done + 1) / (self.warmup + 1))


def build_optimiser(
    name: str,
    model: nn.Module,
    *,
    lr: float,
    head_multiplier: float = 1.0,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
) -> Optimizer:
    """Whatever is outside `model.backbone` is the head. Norms and biases get no weight decay."""
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = (key.startswith("backbone."), parameter.ndim > 1)
            members.setdefault(kind, []).append(parameter)
    groups = [
        {
            "params": parameters,
            "full_lr": lr if in_backbone else lr * head_multiplier,
            "weight_decay": weight_decay if decays else 0.0,
        }
        for (in_backbone, decays), parameters in members.items()
    ]
    optimiser: Optimizer
    if name == "sgd":
        optimiser = SGD(groups, lr, momentum=momentum, fused=True)
    else:
        optimiser = AdamW(groups, lr, betas=(momentum, 0.999), fused=True)

    # The state is made here and not in the first step. Every step then needs the same memory, and
    # a skipped first step cannot leave fused SGD's momentum uninitialised.
    for parameters in members.values():
        for parameter in parameters:
            state = optimiser.state[parameter]
            if name == "sgd":
                state["momentum_buffer"] = torch.zeros_like(parameter)
            else:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
    return optimiser
