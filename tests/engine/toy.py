"""A network of a few hundred weights, and a trainer around it, for tests of the engine alone."""

from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import nn

from leanseg.config.schema import Config, LossConfig, OptimConfig, TrainConfig
from leanseg.engine.inference.evaluation import evaluate
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.normalise import Normalise
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.objective import Objective
from leanseg.engine.training.scorer import Scorer
from leanseg.engine.training.step import TrainStep
from leanseg.engine.training.trainer import Trainer
from leanseg.engine.training.world import RunContext, World
from leanseg.errors import UserError
from leanseg.models.segmenter import Logits
from leanseg.models.spec import ModelSpec
from leanseg.ops import InPlaceABN
from leanseg.signals import StopRequest

MEAN, STD = (120.0, 110.0, 100.0), (60.0, 50.0, 40.0)
INFO = ModelInfo(
    ModelSpec(backbone="resnet18", classes=3, head_channels=8),
    classes=("a", "b", "c"),
    colours=((255, 0, 0), (0, 255, 0), (0, 0, 255)),
    mean=MEAN,
    std=STD,
    crop=(16, 16),
)


class Toy(nn.Module):
    def __init__(self, norm=InPlaceABN, dropout=0.0, aux=False):
        super().__init__()
        conv = nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False)
        self.backbone = nn.Sequential(conv, norm(8), nn.Dropout(dropout))
        self.head = nn.Conv2d(8, 3, 1)
        self.aux_head = nn.Conv2d(8, 3, 1) if aux else None
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        features = self.backbone(images)
        return Logits(self.head(features), self.aux_head and self.aux_head(features))


def sample(k):
    """The label is the brightest band, and each sample ignores a different number of rows."""
    rng = np.random.default_rng(k)
    image = rng.integers(0, 256, (4, 4, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    mask = image.argmax(2).astype(np.uint8)
    mask[: k * 5 % 16] = 255
    return image, mask


def batch(numbers):
    images, masks = zip(*map(sample, numbers), strict=True)
    return torch.from_numpy(np.stack(images)), torch.from_numpy(np.stack(masks))


@dataclass
class Samples:
    """Both the training samples and a validation split."""

    poisoned: tuple = ()
    unreadable: tuple = ()

    def __len__(self):
        return 5

    def name(self, index):
        return f"sample-{index}.png"

    def load(self, index):
        if index in self.unreadable:
            raise UserError(f"{self.name(index)}: cut off")
        return sample(index)

    def open(self, index):
        return self.load(index)

    def __getitem__(self, k):
        image, mask = self.load(k)
        return image * np.float32("nan" if k in self.poisoned else 1), mask, k


class Relabelled(Samples):
    def load(self, index):
        image, mask = super().load(index)
        return image, np.where(mask == 255, mask, (mask + 1) % 3)


def saved_miou(folder, val):
    """Of the run's weights file, by `evaluate` and not by the trainer."""
    model = Toy()
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    predict = Predictor(model.eval(), Normalise(MEAN, STD))
    return evaluate(predict, [val], np.arange(256, dtype=np.uint8), 0).confusion.miou()


def toy_loss(**keys):
    return Objective(LossConfig(**keys), classes=3)


def toy_step(model=None, optimiser="adamw", objective=None, *, clip=0.0, ranks=1, **train):
    torch.manual_seed(0)
    return TrainStep(
        TrainConfig(**{"precision": "fp32"} | train),
        OptimConfig(optimiser, lr=0.02, head_multiplier=3, weight_decay=0.01, clip=clip),
        model or Toy(),
        objective or toy_loss(),
        Normalise(MEAN, STD),
        ranks,
    )


def toy_trainer(
    folder,
    *,
    steps=8,
    samples=None,
    world=None,
    workers=0,
    model=None,
    batch=2,
    accumulate=1,
    ema=0.0,
    val=None,
    **train,
):
    torch.manual_seed(0)
    samples, world = samples or Samples(), world or World()
    cfg = Config(
        train=TrainConfig(steps=steps, **{"validate_every": 4, "checkpoint_every": 2} | train),
        optim=OptimConfig(lr=0.02, warmup_steps=2),
    )
    context = RunContext(folder, world, StopRequest())
    step = toy_step(model or Toy(dropout=0.2), ranks=world.size, ema=ema)
    loader = Loader(samples, samples.name, batch, accumulate, workers, world.rank, world.size)
    scorer = Scorer(cfg, context, step, val or Samples(), INFO, loader)
    return Trainer(cfg, context, step, loader, scorer, setting={})
