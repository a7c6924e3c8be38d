"""Every key of the config, with its type, its default and its limits."""

import os
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

from leanseg.choices import (
    BACKBONES,
    CUSTOM,
    HEADS,
    NORMS,
    OPTIMISERS,
    SCHEDULES,
    SMP,
    SMP_ARCHS,
    TIMM,
)
from leanseg.config.commands import (
    CompareConfig,
    EvaluateConfig,
    ExportConfig,
    FitConfig,
    PredictConfig,
)
from leanseg.config.data import DataConfig
from leanseg.config.given import Given
from leanseg.config.values import (
    at_least,
    between,
    count_or_auto,
    did_you_mean,
    number_or_auto,
    one_of,
)
from leanseg.errors import UserError
from leanseg.sizes import parse_size

BASELINES = ("train", "memory", "none")


@dataclass
class ModelConfig:
    name: str = "deeplab"
    output_stride: int = 16
    pretrained: Any = True  # true, false, a timm name or a file
    aux: bool = False
    dropout: float = 0.0
    head_channels: int = 256
    pooling_size: int = 84  # deeplab_mapillary's window in evaluation, in cells; 0 is global
    arch: str | None = None  # of model=smp
    network: Any = None  # of model=custom: `_target_` and its arguments, for Hydra's instantiate

    def __post_init__(self) -> None:
        one_of("model", self.name, (*HEADS, SMP, CUSTOM))
        if self.name == SMP:
            spellings = {arch.lower(): arch for arch in SMP_ARCHS}
            self.arch = spellings.get(str(self.arch).lower(), str(self.arch))
            one_of("model.arch", self.arch, SMP_ARCHS)
        elif self.arch is not None:
            raise UserError(f"model.arch={self.arch} names a decoder of smp: add model=smp.")
        names_a_class = isinstance(self.network, dict) and "_target_" in self.network
        if names_a_class != (self.name == CUSTOM) or (self.network and not names_a_class):
            raise UserError(
                "A network of your own needs both model=custom and its class, as in "
                "+model.network._target_=package.Class. Its arguments go beside that key."
            )
        one_of("model.output_stride", self.output_stride, (8, 16))
        between("model.dropout", self.dropout, 0, 0.9)
        at_least("model.head_channels", self.head_channels, 1)
        at_least("model.pooling_size", self.pooling_size, 0)
        if not isinstance(self.pretrained, bool | str):
            raise UserError(
                f"model.pretrained={self.pretrained} makes no sense: "
                "use true, false, a timm name or a file."
            )


@dataclass
class BackboneConfig:
    name: str = "resnet50"
    frozen: bool = False
    source: str = "leanseg"  # backbone=timm sets it

    def __post_init__(self) -> None:
        one_of("backbone.source", self.source, ("leanseg", TIMM))
        if self.source != TIMM:
            one_of("backbone", self.name, BACKBONES)


@dataclass
class NormConfig:
    name: str = "inplace"
    frozen: bool = False
    activation: str = "relu"
    activation_param: float = 0.01  # the leaky slope, or ELU's α

    def __post_init__(self) -> None:
        one_of("bn", self.name, NORMS)
        one_of("bn.activation", self.activation, ("relu", "leaky_relu", "elu", "identity"))
        at_least("bn.activation_param", self.activation_param, 1e-6)


@dataclass
class OptimConfig:
    name: str = "adamw"
    lr: Any = 2e-4  # the backbone's, or auto
    head_multiplier: Any = 5.0  # or auto
    weight_decay: float = 0.01
    momentum: float = 0.9  # AdamW's β₁
    power: float = 0.9
    warmup_steps: Any = "auto"
    clip: float = 0.0  # the largest gradient norm; 0 does not clip
    schedule: str = "poly"
    classifier_gain: Any = 1.0
    """Multiplies the first weights and the learning rate of the last layer of leanseg's heads."""
    beta2: Any = 0.999
    """AdamW's β₂."""

    def __post_init__(self) -> None:
        one_of("optim", self.name, OPTIMISERS)
        one_of("optim.schedule", self.schedule, SCHEDULES)
        self.lr = number_or_auto("optim.lr", self.lr, 0)
        self.head_multiplier = number_or_auto("optim.head_multiplier", self.head_multiplier, 0)
        self.classifier_gain = number_or_auto("optim.classifier_gain", self.classifier_gain, 0.01)
        self.beta2 = number_or_auto("optim.beta2", self.beta2, 0, 0.99999)
        for key in ("weight_decay", "power", "clip"):
            at_least(f"optim.{key}", getattr(self, key), 0)
        between("optim.momentum", self.momentum, 0, 0.999)
        count_or_auto("optim.warmup_steps", self.warmup_steps, 0)


@dataclass
class LossConfig:
    fused: bool = True
    class_weights: Any = None  # one number a class, or "balanced"
    smoothing: float = 0.0
    dice: Any = 0.0  # the weight of a Dice term beside the cross-entropy, or auto
    aux_weight: float = 0.4
    focal: float = 0.0  # the exponent γ of (1 − p)^γ; 0 is plain cross-entropy
    ohem: float = 0.0  # only pixels whose label has a lower probability count; 0: all of them

    def __post_init__(self) -> None:
        between("loss.focal", self.focal, 0, 10)
        between("loss.ohem", self.ohem, 0, 1)
        between("loss.smoothing", self.smoothing, 0, 1)
        self.dice = number_or_auto("loss.dice", self.dice, 0)
        at_least("loss.aux_weight", self.aux_weight, 0)
        weights = self.class_weights
        if weights is None or weights == "balanced":
            return
        numbers = isinstance(weights, list) and all(type(w) in (int, float) for w in weights)
        if not (numbers and all(0 <= w < float("inf") for w in weights) and any(weights)):
            raise UserError(
                f"loss.class_weights={weights} makes no sense: use loss.class_weights=balanced, "
                "or a list of one weight a class, none negative and not all 0, such as [1,2.5]."
            )


@dataclass
class MemoryConfig:
    recompute: str = "none"
    budget: str | None = None  # such as 11GiB; the device's free memory if not given
    lean: bool = "${loss.fused}"  # type: ignore[assignment]  # the savings outside the norms

    def __post_init__(self) -> None:
        one_of("memory.recompute", self.recompute, ("none", "light", "max", "auto"))
        if self.budget is not None:
            parse_size(self.budget)


@dataclass
class TrainConfig:
    steps: Any = "auto"  # from `epochs`, or else from the size of the data
    epochs: float | None = None
    accumulate: int = 1
    precision: str = "auto"
    device: str = "auto"
    compile: bool = False
    validate_every: Any = "auto"  # 0: only at the end
    checkpoint_every: int = 500  # 0: only after validation, and when stopped
    ema: float = 0.0  # the decay of an average of the weights; 0 is none
    monitor: str = "miou"  # or dice, or a class's name for its IoU: it chooses the best weights
    patience: int | None = 0  # validations without a gain before the run stops; 0 or null: never
    recalibrate: Any = 0  # batches that measure the norms' statistics before a validation, or auto

    def __post_init__(self) -> None:
        self.patience = self.patience or 0
        at_least("train.patience", self.patience, 0)
        if not 0 <= self.ema < 1:
            raise UserError(
                f"train.ema={self.ema} makes no sense: use a decay below 1, such as "
                "train.ema=0.999, or 0 for no average."
            )
        count_or_auto("train.recalibrate", self.recalibrate, 0)
        count_or_auto("train.steps", self.steps)
        count_or_auto("train.validate_every", self.validate_every, 0)
        if self.epochs is not None:
            at_least("train.epochs", self.epochs, 0.001)
        at_least("train.accumulate", self.accumulate, 1)
        at_least("train.checkpoint_every", self.checkpoint_every, 0)
        one_of("train.precision", self.precision, ("auto", "fp32", "tf32", "bf16", "fp16"))
        one_of("train.device", self.device, ("auto", "cpu", "cuda"))


@dataclass
class Config:
    data: DataConfig = MISSING
    model: ModelConfig = field(default_factory=ModelConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    bn: NormConfig = field(default_factory=NormConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    fit: FitConfig = field(default_factory=FitConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)
    predict: PredictConfig = field(default_factory=PredictConfig)
    export: ExportConfig = field(default_factory=ExportConfig)

    baseline: str = "memory"
    seed: int = 0
    out: str | None = None
    resume: str | None = None
    init: str | None = None
    weights: str | None = None
    input: str | None = None

    overrides: list[str] = field(default_factory=list)  # as typed; filled in by the loader
    from_python: list[str] = field(default_factory=list)  # the objects that the run was given

    # Those objects; None in a command. It is no field, so `replace` keeps it and no file gets it.
    if TYPE_CHECKING:
        given: Given | None = None
    else:
        given: InitVar[Given | None] = None

    def __post_init__(self, given: Given | None = None) -> None:  # noqa: RUF033
        self.given = given
        between("seed", self.seed, 0, 2**32 - 1)
        is_path = os.path.isabs(self.baseline) or os.path.isdir(self.baseline)
        if self.baseline not in BASELINES and not is_path:
            raise UserError(
                f"baseline={self.baseline} is not train, memory, none or an earlier run's folder."
                + did_you_mean("baseline", self.baseline, BASELINES)
            )
