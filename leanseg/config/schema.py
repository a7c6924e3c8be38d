"""Every key of the config, with its type, its default and its limits."""

import os
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from leanseg.choices import (
    BACKBONES,
    CUSTOM,
    HEADS,
    NORMS,
    OPTIMISERS,
    RECOMPUTE,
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

MISSING: Any = (
    "???"  # OmegaConf's mark. `--help` reads this file, and must not wait for that import
)
BASELINES = ("train", "memory", "none")


@dataclass
class ModelConfig:
    name: str = "deeplab"
    """The head, or a whole network: one of smp's, or your own."""
    output_stride: int = 16
    """How many times the backbone shrinks the image: 8 or 16. `model=deeplab_mapillary` sets 8."""
    pretrained: Any = True
    """The first weights: `true`, `false`, a timm name, `owner/repository` on the hub, or a file."""
    aux: bool = False
    """Adds torchvision's auxiliary head, on the stage before the last."""
    dropout: float = 0.0
    """The dropout probability in the heads."""
    head_channels: int = 256
    """The head's width."""
    pooling_size: int = 84
    """`deeplab_mapillary`'s pooling window in evaluation, in cells; 0 is global."""
    arch: str | None = None
    """The decoder of `model=smp`: `Unet` by default, `FPN`, `UPerNet` and others."""
    network: Any = None
    """Your own module for `model=custom`, as in `+model.network._target_=package.Class`. Its
    arguments go beside `_target_`, for Hydra's `instantiate`."""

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
        one_of("model.output_stride", self.output_stride, (8, 16, 32))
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
    """The feature extractor. `backbone=timm backbone.name=NAME` takes any timm network that gives
    feature maps."""
    frozen: bool = False
    """Trains the head alone. The backbone then saves nothing for backward."""
    source: str = "leanseg"
    """The library that builds the backbone. `backbone=timm` sets it."""

    def __post_init__(self) -> None:
        one_of("backbone.source", self.source, ("leanseg", TIMM))
        if self.source != TIMM:
            one_of("backbone", self.name, BACKBONES)


@dataclass
class NormConfig:
    name: str = "inplace"
    """The kind of batch norm. With `_sync`, statistics are over all ranks."""
    frozen: bool = False
    """Uses the running statistics and leaves them fixed. The weight and bias still learn."""
    activation: str = "relu"
    """The activation in leanseg's own layers: `relu`, `leaky_relu`, `elu` or `identity`."""
    activation_param: float = 0.01
    """The leaky slope, or ELU's α, which is 1 in `nn.ELU()`."""

    def __post_init__(self) -> None:
        one_of("bn", self.name, NORMS)
        one_of("bn.activation", self.activation, ("relu", "leaky_relu", "elu", "identity"))
        at_least("bn.activation_param", self.activation_param, 1e-6)


@dataclass
class OptimConfig:
    name: str = "adamw"
    """The optimiser. `sgd` sets `lr=0.005 head_multiplier=10 weight_decay=0.0001`."""
    lr: Any = 2e-4
    """The backbone's peak learning rate."""
    head_multiplier: Any = 5.0
    """The head's learning rate over the backbone's."""
    weight_decay: float = 0.01
    """The weight decay. It is not applied to norms or biases."""
    momentum: Any = 0.9
    """SGD's momentum, or AdamW's β₁."""
    power: Any = 0.9
    """The exponent of the `poly` schedule."""
    warmup_steps: Any = "auto"
    """Steps of linear warm-up. `auto` is 5% of the run, at most 1,000 steps."""
    clip: Any = 0.0
    """The largest gradient norm; 0 does not clip."""
    schedule: str = "poly"
    """The learning rate's schedule. `poly` and `cosine` decay to 0."""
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
        self.momentum = number_or_auto("optim.momentum", self.momentum, 0, 0.999)
        self.power = number_or_auto("optim.power", self.power, 0)
        self.clip = number_or_auto("optim.clip", self.clip, 0)
        at_least("optim.weight_decay", self.weight_decay, 0)
        count_or_auto("optim.warmup_steps", self.warmup_steps, 0)


@dataclass
class LossConfig:
    fused: bool = True
    """Never holds full-size logits. `false` uses stock cross-entropy, in float32."""
    class_weights: Any = None
    """Each class's weight in the loss, or `balanced`: 1 / ln(1.02 + share), from up to 500
    masks."""
    smoothing: float = 0.0
    """Label smoothing."""
    dice: Any = 0.0
    """The weight of a Dice term beside the cross-entropy, or `auto`."""
    aux_weight: float = 0.4
    """The weight of the auxiliary head's loss."""
    focal: float = 0.0
    """The focal loss's exponent, up to 10; 0 is plain cross-entropy."""
    ohem: float = 0.0
    """Only pixels whose label has a probability below this count; 0 counts all."""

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
    recompute: str = "auto"
    """How much backward recomputes: `none`, `light`, `max`, or `auto`, the first that fits
    `memory.budget`."""
    budget: str | None = None
    """The memory to fit in, such as `11GiB` or `12GB`: a whole card, or a CPU's tensors. By
    default, free memory."""
    lean: bool = "${loss.fused}"  # type: ignore[assignment]
    """Turns on the model's memory savings outside its norms. By default it follows `loss.fused`."""

    def __post_init__(self) -> None:
        one_of("memory.recompute", self.recompute, (*RECOMPUTE, "auto"))
        if self.budget is not None:
            parse_size(self.budget)

    @property
    def level(self) -> str:
        """The level of recomputation. `auto` stands for none until training settles it."""
        return "none" if self.recompute == "auto" else self.recompute


@dataclass
class TrainConfig:
    steps: Any = "auto"
    """The number of optimiser steps. `auto` covers each image about 30 times (at most 8 crops an
    image), in 300 to 40,000 steps."""
    epochs: float | None = None
    """Sets the steps, at one crop an image, unless `train.steps` is on the command line."""
    accumulate: int = 1
    """Gradient accumulation: batches for each step."""
    precision: str = "auto"
    """The number format: `fp32`, `tf32`, `bf16` or `fp16`. `auto` is `bf16` from Ampere on and
    with AVX-512 BF16, `fp16` on older GPUs, and otherwise `fp32`."""
    device: str = "auto"
    """The device: `auto`, `cuda` or `cpu`. Apple's GPUs are not used."""
    compile: bool = False
    """Runs the network through `torch.compile`. It has no effect with recomputation."""
    validate_every: Any = "auto"
    """Steps between validations. `auto` is a tenth of the run, at least 100; 0 is only at the
    end."""
    checkpoint_every: int = 500
    """Steps between checkpoints. Each validation and a stop save too; 0 is only those."""
    ema: float = 0.0
    """The decay of a moving average of the weights, such as 0.999; 0 is none."""
    monitor: str = "miou"
    """What chooses the best weights: `miou`, `dice`, or a class's name for its IoU."""
    patience: int | None = 0
    """Validations without a gain before the run stops; 0 or `null` never stops."""
    recalibrate: Any = 0
    """Batches that measure the norms' statistics before each validation, or `auto`."""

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
    """What the run is compared with: `train` (a twin with standard batch norm), `memory` (only
    the twin's step), `none`, or an earlier run's folder."""
    seed: int = 0
    """The random seed of the first weights, the samples, their augmentation and dropout."""
    out: str | None = None
    """The output folder. For `train`, `runs/<time>_<data>_<bn>` by default."""
    resume: str | None = None
    """A run's folder, to continue."""
    init: str | None = None
    """Weights to fine-tune, in place of `model.pretrained`: a leanseg model, or torchvision's
    DeepLabV3."""
    weights: str | None = None
    """The model to evaluate, predict with or export: a `model.safetensors`, its run's folder, or
    the paper's Vistas file."""
    input: str | None = None
    """The image to predict, or a folder of them with its subfolders."""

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
