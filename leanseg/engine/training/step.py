"""One optimisation step. Nothing in it waits for the device, not even the decision to skip it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanseg.config.schema import Config, LossConfig, OptimConfig, TrainConfig
from leanseg.data.source import DataSet
from leanseg.engine.device import DTYPES, pick_precision
from leanseg.engine.gpu import allow_tf32
from leanseg.engine.normalise import Normalise
from leanseg.engine.records.weights import state_on_cpu
from leanseg.engine.training.average import Average
from leanseg.engine.training.objective import Objective, OwnLoss
from leanseg.engine.training.optimiser import build_optimiser, optim_number
from leanseg.errors import UserError
from leanseg.ops.runtime.torch_private import copy_each

Batch = tuple[Tensor, Tensor]  # images N×H×W×bands as loaded; masks N×H×W, uint8

FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_PATIENCE = 2000  # good float16 steps before the scale doubles


class StepResult(NamedTuple):
    """What a step did, as scalars on the device that are the same on every rank."""

    loss: Tensor
    gradient_norm: Tensor
    skipped: Tensor  # weights, running statistics, their average and the optimiser are as before
    failed: Tensor  # skipped, and not merely to lower float16's loss scale


class _Buffers:
    """Several buffers that are read and written as one vector, which saves a launch for each."""

    def __init__(self, buffers: Iterable[Tensor], device: torch.device) -> None:
        self._parts = [buffer.view(-1) for buffer in buffers] or [torch.zeros(1, device=device)]

    def read(self) -> Tensor:
        return torch.cat(self._parts)

    def write(self, values: Tensor) -> None:
        copy_each(self._parts, values.split([len(part) for part in self._parts]))


class TrainStep:
    """Runs forward, backward and the optimiser, on one rank or on several."""

    def __init__(
        self,
        train: TrainConfig,
        optim: OptimConfig,
        model: nn.Module,
        objective: Objective,
        normalise: Normalise,
        ranks: int = 1,
    ) -> None:
        self.model, self.ranks, self.dtype = model, ranks, DTYPES[train.precision]
        self.optimiser, self.clip = build_optimiser(optim, model), optim_number(optim, "clip")
        self.device = device = next(model.parameters()).device
        self.objective, self.normalise = objective.to(device), normalise.to(device)
        self.is_external = bool(getattr(model, "is_external", False))  # see Model

        stored = model.state_dict().keys()
        buffers = {n: b for n, b in model.named_buffers() if n in stored and b.is_contiguous()}
        floats = {n: b for n, b in buffers.items() if b.is_floating_point() and _may_change(b)}
        self.statistics = _Buffers(floats.values(), device)
        self.counters = _Buffers((b for b in buffers.values() if not b.is_floating_point()), device)

        # torch.amp.GradScaler would do, but it cannot be told to skip for other reasons.
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

        self.ddp: DistributedDataParallel | None = None
        if ranks > 1:
            # Buffers are shared before validation and not at every step. The option was renamed.
            renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"find_unused_parameters": self.is_external}
            options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
            self.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
        self.network = torch.compile(self.ddp or model) if train.compile else self.ddp or model
        # Only now, when DDP has given every rank the weights of rank 0.
        learning = [n for n, p in model.named_parameters() if p.requires_grad and _may_change(p)]
        self.average = Average(model, [*learning, *floats], train.ema) if train.ema else None
        self.average_tensors = list(self.average.tensors.values()) if self.average else []

    def __call__(
        self, batches: Sequence[Batch], lr_scale: float = 1.0, *, dry_run: bool = False
    ) -> StepResult:
        """Accumulates over `batches`. A dry run does all the work, and then skips the update."""
        saved = [(buffers, buffers.read()) for buffers in (self.statistics, self.counters)]
        loss = self.forward_backward(batches)

        # One rank's bad statistics must stop every rank, so they travel with the loss.
        loss = torch.where(self.statistics.read().isfinite().all(), loss, torch.nan)
        if self.ranks > 1:
            dist.all_reduce(loss)
        gradients = (p.grad for p in self.model.parameters() if p.grad is not None)
        norm = torch.nn.utils.get_total_norm(gradients).float()
        skipped = ~(loss.isfinite() & norm.isfinite()) | dry_run
        failed, divisor = skipped, None
        if self.dtype == torch.float16:
            divisor = self.loss_scale.clone()
            norm = norm / divisor
            overflow = loss.isfinite() & ~norm.isfinite() & (divisor > 1)
            failed = skipped & ~overflow
            if not dry_run:
                streak = torch.where(skipped, 0, self.good_steps + 1)
                grows = streak >= LOSS_SCALE_PATIENCE
                self.loss_scale.mul_(torch.where(overflow, 0.5, torch.where(grows, 2.0, 1.0)))
                self.good_steps.copy_(torch.where(grows, 0, streak))
        if self.clip:
            excess = (norm / self.clip).clamp(min=1)
            divisor = excess if divisor is None else divisor * excess

        for group in self.optimiser.param_groups:
            group["lr"] = group["full_lr"] * lr_scale
        # Fused optimisers read these two on the device: it is how GradScaler drives them.
        vars(self.optimiser).update(found_inf=skipped.float(), grad_scale=divisor)
        if self.device.type != "meta":  # no fused kernels there, and they allocate nothing
            self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=self.ddp is None)  # DDP keeps its buckets anyway
        for buffers, before in saved:
            buffers.write(torch.where(skipped, before, buffers.read()))
        if self.average:
            self.average.update(skipped)
        return StepResult(loss, norm, skipped, failed)

    def forward_backward(self, batches: Sequence[Batch]) -> Tensor:
        """Adds the step's gradients to the model's, and returns this rank's share of its loss."""
        moved = [[t.to(self.device, non_blocking=True) for t in batch] for batch in batches]
        mass = torch.stack([self.objective.labelled_weight(masks) for _, masks in moved]).sum()
        if self.ranks > 1:
            dist.all_reduce(mass)
        shares = []
        for number, (images, masks) in enumerate(moved, 1):
            with self.ddp.no_sync() if self.ddp and number < len(moved) else nullcontext():
                # No name holds the logits, so that backward can free them.
                share = self.objective(
                    *self._forward(self.network, images), masks, mass, len(moved) * self.ranks
                )
                scaled = share * self.ranks  # DDP takes the mean of what should be summed
                if self.dtype == torch.float16:
                    scaled = scaled * self.loss_scale
                # cuDNN remembers its choice of algorithm for each thread. On autograd's own, a
                # recomputed convolution would be tuned again, and might round differently.
                with torch.autograd.set_multithreading_enabled(False):
                    scaled.backward()
            shares.append(share.detach())
        return torch.stack(shares).sum()

    def dry_forward(self, images: Tensor) -> None:
        """Runs a forward pass that changes nothing. The memory engine plans the next from it."""
        statistics, counts = self.statistics.read(), self.counters.read()
        self._forward(self.model, images)
        self.statistics.write(statistics)
        self.counters.write(counts)

    @torch.no_grad()
    def recalibrate(self, batches: Iterable[Tensor]) -> None:
        """Gives each norm that learns the mean statistics of these batches of images.

        Training leaves mostly those of its last few crops, seen with earlier weights. The batches
        should be training's own: on unaugmented images, the norms would not work as they learnt to.
        """
        modules: list[Any] = [module for module in self.model.modules() if module.training]
        momenta = {m: m.momentum for m in modules if getattr(m, "track_running_stats", False)}
        before, counts = self.statistics.read(), self.counters.read()
        self.model.eval()  # no dropout
        try:
            for number, images in enumerate(batches if momenta else (), 1):
                for norm in momenta:
                    norm.training, norm.momentum = True, 1 / number
                self._forward(self.model, images)
        finally:
            self.model.train()
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        after = self.statistics.read()
        self.statistics.write(after if after.isfinite().all() else before)  # float16 can overflow
        self.counters.write(counts)
        self.share_statistics()

    def share_statistics(self) -> None:
        """Gives every rank the running statistics of rank 0, which are the ones that are saved."""
        if self.ranks > 1:
            dist.broadcast(values := self.statistics.read(), 0)
            self.statistics.write(values)

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Gives every rank's model the weights to score, and undoes all changes after the block.

        Rank 0's average follows from its own model alone, so a checkpoint needs no other rank's.
        """
        self.share_statistics()
        own = state_on_cpu(self.model)  # the device may have no room for a copy
        try:
            if self.average:
                self.average.copy_to_model()
                self.share_statistics()
            yield
        finally:
            self.model.load_state_dict(own)

    def state_dict(self) -> dict[str, Any]:
        """Collects what a checkpoint saves. Learning rates and decay are left to the config."""
        state: dict[str, Any] = {"loss_scale": self.loss_scale, "good_steps": self.good_steps}
        state.update(model=self.model.state_dict(), optimiser=self.optimiser.state_dict()["state"])
        if self.average:
            state["average"] = {"tensors": self.average.tensors, "updates": self.average.updates}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        # Copied into place: fused optimisers walk memory in order, so strides have to stay the
        # parameters' own.
        _copy_into({key: own for key, own in self.state_dict().items() if key != "model"}, state)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32 or self.device.type == "meta":
            return nullcontext()
        # Each weight is used once a pass, so autocast's cache would only keep copies alive.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _forward(self, network: Any, images: Tensor) -> Any:
        with self.autocast():
            return network(self.normalise(images.to(self.device)))


def _may_change(tensor: Tensor) -> bool:
    """Whether a tensor is finite. One that starts with an infinity is a constant, as a mask is."""
    return tensor.is_meta or not tensor.isinf().any()


def _copy_into(own: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key, value in own.items():
        if isinstance(value, dict):
            _copy_into(value, saved[key])
        else:
            value.copy_(saved[key])


def make_step(
    cfg: Config, model: nn.Module, data_set: DataSet, device: torch.device, ranks: int = 1
) -> TrainStep:
    """Builds a run's step around a model, which it moves to the device in training mode."""
    allow_tf32(cfg.train.precision == "tf32")
    classes, joint_ranks = len(data_set.classes), ranks if cfg.bn.name.endswith("_sync") else 1
    if "loss" not in cfg.from_python:
        objective = Objective(cfg.loss, classes, joint_ranks)
    elif device.type == "meta":  # the user's code may read values, so PyTorch's loss stands in
        objective = Objective(LossConfig(fused=False), classes)
    elif cfg.given and cfg.given.loss is not None:
        objective = OwnLoss(cfg.loss, cfg.given.loss)
    else:
        raise UserError("This run's loss was a function in Python: give it again, as loss=.")
    train = replace(cfg.train, precision=pick_precision(cfg, device))
    normalise = Normalise(data_set.mean, data_set.std)
    return TrainStep(train, cfg.optim, model.to(device).train(), objective, normalise, ranks)
