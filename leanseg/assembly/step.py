"""From the config to the objects of a training step."""

import os

import torch
import torch.distributed as dist

from leanseg.assembly.network import custom_network, names_in_spec
from leanseg.assembly.objective import make_objective
from leanseg.config.schema import Config, OptimConfig
from leanseg.data.source import DataSet
from leanseg.engine.gpu import allow_tf32, require_usable
from leanseg.engine.inference.normalise import Normalise
from leanseg.engine.training.optimiser import build_optimiser
from leanseg.engine.training.step import TrainStep
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.heads.base import classifiers
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from leanseg.ops.runtime.torch_private import cpu_has_bfloat16


def pick_device(cfg: Config) -> torch.device:
    if cfg.train.device == "cpu" or (cfg.train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("train.device=cuda, but PyTorch sees no GPU. Use train.device=cpu.")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"There are more ranks than GPUs here: use --nproc-per-node {count}.")
    device = torch.device("cuda", index)
    require_usable(device)
    return device


def pick_precision(cfg: Config, device: torch.device) -> str:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    if cfg.train.precision != "auto":
        return cfg.train.precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Processors with AMX have the AVX-512 instructions too.
    native = torch.backends.mkldnn.is_available() and cpu_has_bfloat16()
    return "bf16" if native else "fp32"


def model_spec(cfg: Config, data_set: DataSet) -> ModelSpec:
    head, backbone = names_in_spec(cfg)
    return ModelSpec(
        head=head,
        backbone=backbone,
        classes=len(data_set.classes),
        output_stride=cfg.model.output_stride,
        aux=cfg.model.aux,
        bands=len(data_set.mean),
        activation=cfg.bn.activation,
        activation_param=cfg.bn.activation_param,
        dropout=cfg.model.dropout,
        head_channels=cfg.model.head_channels,
        pooling_size=cfg.model.pooling_size,
    )


def make_model(cfg: Config, spec: ModelSpec) -> Model:
    """With random weights, drawn from torch's global generator."""
    model = build_model(
        spec,
        norm=cfg.bn.name,
        frozen_statistics=cfg.bn.frozen,
        frozen_backbone=cfg.backbone.frozen,
        lean=cfg.memory.lean,
        recompute=cfg.memory.level,
        network=custom_network(cfg),
    )
    for layer in classifiers(model):
        layer.weight.data *= _optim_number(cfg, "classifier_gain")
    return model


def _optim_number(cfg: Config, key: str) -> float:
    """Only training settles `auto`, and memory does not depend on it."""
    return float(getattr(OptimConfig if getattr(cfg.optim, key) == "auto" else cfg.optim, key))


def make_step(
    cfg: Config,
    model: torch.nn.Module,
    data_set: DataSet,
    device: torch.device,
    *,
    distributed: bool = False,
) -> TrainStep:
    """Moves the model to the device, and puts it in training mode."""
    allow_tf32(cfg.train.precision == "tf32")
    model.to(device).train()
    keys = "lr", "head_multiplier", "classifier_gain", "momentum", "beta2"
    optimiser = build_optimiser(
        cfg.optim.name,
        model,
        **{key: _optim_number(cfg, key) for key in keys},
        weight_decay=cfg.optim.weight_decay,
    )
    return TrainStep(
        model,
        optimiser,
        make_objective(cfg, data_set, device, dist.get_world_size() if distributed else 1),
        Normalise(data_set.mean, data_set.std),
        precision=pick_precision(cfg, device),
        clip=_optim_number(cfg, "clip"),
        compiled=cfg.train.compile,
        distributed=distributed,
        ema=cfg.train.ema,
    )
