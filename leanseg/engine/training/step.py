"""One optimisation step. Nothing in it waits for the device, not even the decision to skip it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.device import DTYPES, pick_precision
from leanseg.engine.gpu import allow_tf32
from leanseg.engine.normalise import Normalise
from leanseg.engine.training.average import Average
from leanseg.engine.training.objective import Objective, make_objective
from leanseg.engine.training.optimiser import make_optimiser, optim_number
from leanseg.ops.runtime.torch_private import copy_each

Batch = tuple[Tensor, Tensor]  # images N×H×W×bands as loaded; masks N×H×W, uint8

FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_PATIENCE = 2000  # good float16 steps before the scale doubles


class StepResult(NamedTuple):
    """Scalars on the device, the same on every rank."""

    loss: Tensor
    gradient_norm: Tensor
    skipped: Tensor  # weights, running statistics, their average and the optimiser are as before
    failed: Tensor  # skipped, and not merely to lower float16's loss scale


def _changing_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Finds the buffers that a step may change: stored ones that are not infinite on purpose."""
    stored = model.state_dict().keys()
    buffers = ((name, b) for name, b in model.named_buffers() if name in stored)
    return {name: b for name, b in buffers if b.is_contiguous() and not _has_infinity(b)}


def _has_infinity(tensor: Tensor) -> bool:
    return not tensor.is_meta and bool(tensor.isinf().any())


def _averaged_names(model: nn.Module) -> list[str]:
    """Names the tensors to average. Frozen weights need no copy, and tied ones are named once."""
    weights = [n for n, p in model.named_parameters() if p.requires_grad and not _has_infinity(p)]
    return weights + [name for name, b in _changing_buffers(model).items() if b.is_floating_point()]


class TrainStep:
    """Runs forward, backward and the optimiser, on one rank or on several."""

    def __init__(
        self,
        model: nn.Module,
        optimiser: Optimizer,
        objective: Objective,
        normalise: Normalise,
        *,
        precision: str = "fp32",
        clip: float = 0.0,
        compiled: bool = False,
        distributed: bool = False,
        ema: float = 0.0,
    ) -> None:
        self.model, self.optimiser, self.clip = model, optimiser, clip
        self.device = next(model.parameters()).device
        self.dtype = DTYPES[precision]
        self.objective, self.normalise = objective.to(self.device), normalise.to(self.device)
        self.is_external = bool(getattr(model, "is_external", False))  # see Model
        self.ranks = dist.get_world_size() if distributed else 1

        buffers = [buffer.view(-1) for buffer in _changing_buffers(model).values()]
        self.statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        self.counters = [buffer for buffer in buffers if not buffer.is_floating_point()]

        # torch.amp.GradScaler would do, but it cannot be told to skip for other reasons.
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=self.device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=self.device)

        self.ddp: DistributedDataParallel | None = None
        if self.ranks > 1:
            # Buffers are shared before validation and not at every step. The option was renamed.
            renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
            off: dict[str, Any] = {
                "forward_sync_buffers" if renamed else "broadcast_buffers": False
            }
            off["find_unused_parameters"] = self.is_external
            self.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **off)
        network = self.ddp or model
        self.network = torch.compile(network) if compiled else network
        # Only now, when DDP has given every rank the weights of rank 0.
        self.average = Average(model, _averaged_names(model), ema) if ema else None

    @property
    def average_tensors(self) -> list[Tensor]:
        return list(self.average.tensors.values()) if self.average else []

    def __call__(
        self, batches: Sequence[Batch], lr_scale: float = 1.0, *, dry_run: bool = False
    ) -> StepResult:
        """Accumulates over `batches`. A dry run does all the work, and then skips the update."""
        saved = [(group, torch.cat(group)) for group in (self.statistics, self.counters) if group]
        loss = self.forward_backward(batches)

        # One rank's bad statistics must stop every rank, so they travel with the loss.
        if self.statistics:
            loss = torch.where(torch.cat(self.statistics).isfinite().all(), loss, torch.nan)
        if self.ranks > 1:
            dist.all_reduce(loss)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).float()
        del gradients
        skipped = ~(loss.isfinite() & norm.isfinite()) | dry_run
        failed, divisor = skipped, None
        if self.dtype == torch.float16:
            divisor = self.loss_scale.clone()
            norm = norm / divisor
            overflow = loss.isfinite() & ~norm.isfinite() & (divisor > 1)
            failed = skipped & ~overflow
            if not dry_run:
                self._move_loss_scale(skipped, overflow)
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
            chosen = torch.where(skipped, before, torch.cat(buffers))
            copy_each(buffers, chosen.split([len(b) for b in buffers]))
        if self.average:
            self.average.update(skipped)
        return StepResult(loss, norm, skipped, failed)

    def forward_backward(self, batches: Sequence[Batch]) -> Tensor:
        """Adds the step's gradients to the model's, and returns this rank's share of its loss."""
        batches = [
            (images.to(self.device, non_blocking=True), masks.to(self.device, non_blocking=True))
            for images, masks in batches
        ]
        mass = torch.stack([self.objective.labelled_weight(masks) for _, masks in batches]).sum()
        if self.ranks > 1:
            dist.all_reduce(mass)
        shares = []
        for number, (images, masks) in enumerate(batches, 1):
            with self.ddp.no_sync() if self.ddp and number < len(batches) else nullcontext():
                share = self._loss(images, masks, mass, len(batches) * self.ranks)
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
        buffers = [*self.statistics, *self.counters]
        before = [buffer.clone() for buffer in buffers]
        with self.autocast():
            self.model(self.normalise(images.to(self.device)))
        if buffers:
            copy_each(buffers, before)

    def share_statistics(self) -> None:
        """Gives every rank the running statistics of rank 0, which are the ones that are saved."""
        if self.ranks > 1 and self.statistics:
            joint = torch.cat(self.statistics)
            dist.broadcast(joint, 0)
            copy_each(self.statistics, joint.split([len(b) for b in self.statistics]))

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """In this block the model has the weights to score and save, the same on every rank.

        Rank 0's average follows from its own model alone, so a checkpoint needs no other rank's.
        """
        self.share_statistics()  # the model's own too, as in a run without an average
        if self.average is None:
            yield
            return
        with self.average.in_model():
            self.share_statistics()
            yield

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict()["state"],
            "loss_scale": self.loss_scale,
            "good_steps": self.good_steps,
            **({"average": self.average.state_dict()} if self.average else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates and decay are not part of the state: they stay as this step was built."""
        self.model.load_state_dict(state["model"])
        # Copied into place: fused optimisers walk memory in order, so strides have to stay the
        # parameters' own.
        for index, entry in self.optimiser.state_dict()["state"].items():
            for name, tensor in entry.items():
                tensor.copy_(state["optimiser"][index][name])
        self.loss_scale.copy_(state["loss_scale"])
        self.good_steps.copy_(state["good_steps"])
        if self.average:
            self.average.load_state_dict(state["average"])

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.dtype != torch.float32 and self.device.type != "meta"
        # Each weight is used once a pass, so autocast's cache would only keep copies alive.
        kind = self.device.type
        return torch.autocast(kind, self.dtype, cache_enabled=False) if mixed else nullcontext()

    def _loss(self, images: Tensor, masks: Tensor, mass: Tensor, batches: int) -> Tensor:
        with self.autocast():
            main, aux = self.network(self.normalise(images))
        loss: Tensor = self.objective(main, aux, masks, mass, batches)
        return loss

    def _move_loss_scale(self, skipped: Tensor, overflow: Tensor) -> None:
        streak = torch.where(skipped, 0, self.good_steps + 1)
        grows = streak >= LOSS_SCALE_PATIENCE
        self.loss_scale.mul_(torch.where(overflow, 0.5, torch.where(grows, 2.0, 1.0)))
        self.good_steps.copy_(torch.where(grows, 0, streak))


def make_step(
    cfg: Config,
    model: nn.Module,
    data_set: DataSet,
    device: torch.device,
    *,
    distributed: bool = False,
) -> TrainStep:
    """Builds the step around a model, which it moves to the device and puts in training mode."""
    allow_tf32(cfg.train.precision == "tf32")
    model.to(device).train()
    return TrainStep(
        model,
        make_optimiser(cfg.optim, model),
        make_objective(cfg, data_set, device, dist.get_world_size() if distributed else 1),
        Normalise(data_set.mean, data_set.std),
        precision=pick_precision(cfg, device),
        clip=optim_number(cfg.optim, "clip"),
        compiled=cfg.train.compile,
        distributed=distributed,
        ema=cfg.train.ema,
    )
