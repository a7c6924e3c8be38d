"""Every key of the config, with its type, its default and its limits."""

import os
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from leanseg import choices
from leanseg.choices import CUSTOM, SMP, TIMM
from leanseg.clock import parse_time
from leanseg.config import commands
from leanseg.config.data import DataConfig
from leanseg.config.given import Given
from leanseg.config.members import as_paths
from leanseg.config.values import Section, choice, count, did_you_mean, no_sense, number, one_of
from leanseg.errors import UserError
from leanseg.sizes import parse_size

BASELINES = ("train", "memory", "none")


@dataclass
class ModelConfig(Section):
    prefix = "model."
    name: str = "deeplab"
    """The head, or a whole network: one of smp's, or your own. `data=custom` sets `auto`."""
    output_stride: int = choice(16, (8, 16, 32))
    """How many times the backbone shrinks the image: 8, 16 or 32. The paper's head sets 8."""
    pretrained: Any = True
    """The first weights: `true`, `false`, a timm name, `owner/repository` on the hub, or a file."""
    aux: bool = False
    """Adds torchvision's auxiliary head, on the stage before the last."""
    dropout: float = number(0.0, 0, 0.9)
    """The dropout probability in the heads."""
    head_channels: int = count(256, 1)
    """The head's width."""
    pooling_size: int = count(84, 0)
    """`deeplab_mapillary`'s pooling window in evaluation, in cells; 0 is global."""
    arch: str | None = None
    """The decoder of `model=smp`: `Unet` by default, `FPN`, `UPerNet` and others."""
    network: Any = None
    """Your own module, as in `+model.network._target_=package.Class`, and its arguments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("model", self.name, (*choices.HEADS, SMP, CUSTOM, "auto"))
        if self.name == SMP:
            spellings = {arch.lower(): arch for arch in choices.SMP_ARCHS}
            arch = spellings.get(str(self.arch).lower(), self.arch)
            self.arch = one_of("model.arch", arch, choices.SMP_ARCHS)
        elif self.arch is not None:
            raise UserError(f"model.arch={self.arch} names a decoder of smp: add model=smp.")
        names_a_class = isinstance(self.network, dict) and "_target_" in self.network
        if names_a_class != (self.name == CUSTOM) or (self.network and not names_a_class):
            raise UserError(
                "A network of your own needs both model=custom and its class, as in "
                "+model.network._target_=package.Class. Its arguments go beside that key."
            )
        if not isinstance(self.pretrained, bool | str):
            wanted = "true, false, a timm name or a file"
            raise no_sense("model.pretrained", self.pretrained, wanted)


@dataclass
class BackboneConfig(Section):
    prefix = "backbone."
    name: str = "resnet50"
    """The feature extractor. `backbone=timm backbone.name=NAME` takes any timm network that gives
    feature maps. `data=custom` sets `auto`."""
    frozen: bool = False
    """Trains the head alone."""
    source: str = choice("leanseg", ("leanseg", TIMM))
    """The library that builds the backbone. `backbone=timm` sets it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source != TIMM:
            one_of("backbone", self.name, (*choices.BACKBONES, "auto"))


@dataclass
class NormConfig(Section):
    prefix = "bn."
    name: str = choice("inplace", choices.NORMS)
    """The kind of batch norm. With `_sync`, statistics are over all ranks."""
    frozen: bool = False
    """Uses the running statistics and leaves them fixed. The weight and bias still learn."""
    activation: str = choice("relu", ("relu", "leaky_relu", "elu", "identity"))
    """The activation in leanseg's own layers: `relu`, `leaky_relu`, `elu` or `identity`."""
    activation_param: float = number(0.01, 1e-6)
    """The leaky slope, or ELU's α, which is 1 in `nn.ELU()`."""


@dataclass
class OptimConfig(Section):
    prefix = "optim."
    name: str = choice("adamw", choices.OPTIMISERS)
    """The optimiser. `sgd` sets `lr=0.005 head_multiplier=10 weight_decay=0.0001`."""
    lr: Any = number(2e-4, 0, auto=True)
    """The backbone's peak learning rate."""
    head_multiplier: Any = number(5.0, 0, auto=True)
    """The head's learning rate over the backbone's."""
    weight_decay: float = number(0.01, 0)
    """The weight decay. It is not applied to norms or biases."""
    momentum: Any = number(0.9, 0, 0.999, auto=True)
    """SGD's momentum, or AdamW's β₁."""
    power: Any = number(0.9, 0, auto=True)
    """The exponent of the `poly` schedule."""
    warmup_steps: Any = count("auto", 0, auto=True)
    """Steps of linear warm-up. `auto` is 5% of the run, at most 1,000 steps."""
    clip: Any = number(0.0, 0, auto=True)
    """The largest gradient norm; 0 does not clip."""
    schedule: str = choice("poly", choices.SCHEDULES)
    """The learning rate's schedule. `poly` and `cosine` decay to 0."""
    classifier_gain: Any = number(1.0, 0.01, auto=True)
    """Multiplies the first weights and the learning rate of the last layer of leanseg's heads."""
    beta2: Any = number(0.999, 0, 0.99999, auto=True)
    """AdamW's β₂."""
    layer_decay: Any = number(1.0, 0, 1, auto=True)
    """Each earlier layer's learning rate over the next one's, in the backbone."""


@dataclass
class LossConfig(Section):
    prefix = "loss."
    fused: bool = True
    """Never holds full-size logits. `false` uses stock cross-entropy, in float32."""
    class_weights: Any = None
    """Each class's weight in the loss, or `balanced`: 1 / ln(1.02 + share), from up to 500
    masks."""
    smoothing: float = number(0.0, 0, 1)
    """Label smoothing."""
    dice: Any = number(0.0, 0, auto=True)
    """The weight of a Dice term beside the cross-entropy, or `auto`."""
    aux_weight: float = number(0.4, 0)
    """The weight of the auxiliary head's loss."""
    focal: float = number(0.0, 0, 10)
    """The focal loss's exponent, up to 10; 0 is plain cross-entropy."""
    ohem: float = number(0.0, 0, 1)
    """Only pixels whose label has a probability below this count; 0 counts all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.class_weights
        numbers = isinstance(weights, list) and all(type(w) in (int, float) for w in weights)
        is_valid = numbers and all(0 <= w < float("inf") for w in weights) and any(weights)
        if not is_valid and weights not in (None, "balanced"):
            wanted = "balanced, or one weight a class, none negative and not all 0, as in [1,2.5]"
            raise no_sense("loss.class_weights", weights, wanted)


@dataclass
class MemoryConfig(Section):
    prefix = "memory."
    recompute: str = choice("auto", (*choices.RECOMPUTE, "auto"))
    """How much backward recomputes: `none`, `light`, `max`, or `auto`, the first that fits
    `memory.budget`."""
    budget: str | None = None
    """The memory to fit in, such as `11GiB` or `12GB`: a whole card, or a CPU's tensors. By
    default, free memory."""
    lean: bool = "${loss.fused}"  # type: ignore[assignment]
    """Turns on the model's memory savings outside its norms."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is not None:
            parse_size(self.budget)

    @property
    def level(self) -> str:
        """The level of recomputation. `auto` stands for none until training settles it."""
        return "none" if self.recompute == "auto" else self.recompute


@dataclass
class TrainConfig(Section):
    prefix = "train."
    steps: Any = count("auto", 1, auto=True)
    """The number of optimiser steps. `auto` covers each image about 30 times (at most 8 crops an
    image), in 300 to 40,000 steps."""
    epochs: float | None = number(None, 0.001)
    """Sets the steps, at one crop an image, unless `train.steps` is on the command line."""
    time: str | None = None
    """The time in which the command ends, such as `45m` or `1h30m`, with its schedule complete."""
    accumulate: int = count(1, 1)
    """Gradient accumulation: batches for each step."""
    precision: str = choice("auto", ("auto", "fp32", "tf32", "bf16", "fp16"))
    """The number format: `fp32`, `tf32`, `bf16` or `fp16`. `auto` is `bf16` from Ampere on and
    with AVX-512 BF16, `fp16` on older GPUs, and otherwise `fp32`."""
    device: str = choice("auto", ("auto", "cpu", "cuda"))
    """The device: `auto`, `cuda` or `cpu`. Apple's GPUs are not used."""
    compile: bool = False
    """Runs the network through `torch.compile`. It has no effect with recomputation."""
    validate_every: Any = count("auto", 0, auto=True)
    """Steps between validations. `auto` is a quarter of the run, within 20 to 100, and a tenth
    of a run of over 1,000 steps. 0 is only at the end."""
    checkpoint_every: int = count(500, 0)
    """Steps between checkpoints. Each validation and a stop save too; 0 is only those."""
    ema: float = number(0.0, 0, 0.9999999)
    """The decay of a moving average of the weights, such as 0.999; 0 is none."""
    monitor: str = "miou"
    """What chooses the best weights: `miou`, `dice`, or a class's name for its IoU."""
    patience: int | None = count(0, 0)
    """Validations without a gain before the run stops; 0 or `null` never stops."""
    recalibrate: Any = count(0, 0, auto=True)
    """Batches that measure the norms' statistics before each validation, or `auto`."""

    def __post_init__(self) -> None:
        self.patience, _ = self.patience or 0, self.seconds  # which refuses a wrong time
        super().__post_init__()

    @property
    def seconds(self) -> float | None:
        return None if self.time is None else parse_time(self.time)


@dataclass
class Config(Section):
    data: DataConfig = "???"  # type: ignore[assignment]  # for OmegaConf: a group must fill it
    model: ModelConfig = field(default_factory=ModelConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    bn: NormConfig = field(default_factory=NormConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    fit: commands.FitConfig = field(default_factory=commands.FitConfig)
    compare: commands.CompareConfig = field(default_factory=commands.CompareConfig)
    evaluate: commands.EvaluateConfig = field(default_factory=commands.EvaluateConfig)
    predict: commands.PredictConfig = field(default_factory=commands.PredictConfig)
    export: commands.ExportConfig = field(default_factory=commands.ExportConfig)

    baseline: str = "memory"
    """What the run is compared with: `train` (a twin with standard batch norm), `memory` (only
    the twin's step), `none`, or an earlier run's folder."""
    seed: int = count(0, 0, 2**32 - 1)
    """The seed of the first weights, the samples and dropout."""
    out: str | None = None
    """The output folder. For `train`, `runs/<time>_<data>_<bn>` by default."""
    resume: str | None = None
    """A run's folder, to continue."""
    init: str | None = None
    """Weights to fine-tune, in place of `model.pretrained`: a leanseg model, or torchvision's
    DeepLabV3."""
    weights: Any = None
    """The model to evaluate, predict with or export: a `model.safetensors`, its run's folder, or
    the paper's Vistas file. A list of them, or a sweep's folder, is an ensemble."""
    input: str | None = None
    """The image to predict, or a folder of them with its subfolders."""

    overrides: list[str] = field(default_factory=list)  # as typed; filled in by the loader
    from_python: list[str] = field(default_factory=list)  # the objects that the run was given

    # The objects themselves, or None. It is no field, so `replace` keeps it and no file gets it.
    if TYPE_CHECKING:
        given: Given | None = None
    else:
        given: InitVar[Given | None] = None

    def __post_init__(self, given: Given | None = None) -> None:  # noqa: RUF033
        self.given = given
        self.weights = None if self.weights is None else as_paths(self.weights)
        super().__post_init__()
        is_path = os.path.isabs(self.baseline) or os.path.isdir(self.baseline)
        if self.baseline not in BASELINES and not is_path:
            raise UserError(
                f"baseline={self.baseline} is not train, memory, none or an earlier run's folder."
                + did_you_mean("baseline", self.baseline, BASELINES)
            )
