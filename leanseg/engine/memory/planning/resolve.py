"""Replaces each `auto` of a training config with a value, which the run then records."""

import math
import os
from copy import deepcopy

import numpy as np
import torch

from leanseg.config.data import CustomDataConfig, crop_size
from leanseg.config.load import typed_keys
from leanseg.config.schema import BASELINES, Config
from leanseg.data.io.windows import histogram
from leanseg.data.source import IGNORE, DataSet
from leanseg.engine.device import pick_precision
from leanseg.engine.memory.planning.auto import resolve_auto
from leanseg.engine.memory.planning.network import choose_network, steps_in_time
from leanseg.engine.memory.planning.planner import image_sizes
from leanseg.engine.memory.planning.recipe import RULES, Decision, decide, say_decisions
from leanseg.engine.records.weights import weights_file
from leanseg.engine.training.loader_settings import scale_of
from leanseg.errors import UserError

# Without train.steps or train.epochs, the crops cover each image about PASSES times.
PASSES, MOST_CROPS_AN_IMAGE = 30, 8
FEWEST_STEPS, MOST_STEPS = 300, 40_000
WEIGHT_SAMPLES = 500  # masks read for loss.class_weights=balanced


def settled(cfg: Config, data_set: DataSet, device: torch.device, ranks: int) -> Config:
    """Returns a copy of the config with a value for every `auto`, and prints the choices."""
    cfg = deepcopy(cfg)
    cfg.train.precision = pick_precision(cfg, device)
    decisions = {} if cfg.resume else choose_network(cfg, data_set)
    decisions |= decide(cfg, data_set, "data.image_scale", "loss.dice")  # both cost memory
    cfg = resolve_auto(cfg, data_set)
    _require_a_variance(cfg, ranks)
    train = cfg.train
    by_epochs = train.epochs and not cfg.resume and "train.steps" not in typed_keys(cfg)
    if train.steps == "auto" and train.time and not train.epochs:
        train.steps = steps_in_time(cfg, cfg.backbone.name)  # for the rules; the clock decides
    elif train.steps == "auto" or by_epochs:  # epochs also beat the steps of a preset or a recipe
        train.steps = run_length(cfg, data_set, cfg.data.batch * train.accumulate * ranks)
        if not train.epochs:
            aim = f"about {PASSES} passes over the images, within {FEWEST_STEPS} to {MOST_STEPS:,}"
            decisions["train.steps"] = Decision(train.steps, aim)
    say_decisions(decisions | decide(cfg, data_set, *RULES))  # the others need the run's length
    if train.validate_every == "auto":
        short = min(max(20, math.ceil(train.steps / 4)), 100)  # so that it has a curve too
        train.validate_every = max(short, math.ceil(train.steps / 10))
    if cfg.optim.warmup_steps == "auto":
        cfg.optim.warmup_steps = min(1000, train.steps // 20)
    if cfg.loss.class_weights == "balanced":
        cfg.loss.class_weights = balanced_weights(data_set)
        print(f"Class weights: {cfg.loss.class_weights}")
    return cfg


def anchor_paths(cfg: Config) -> None:
    """Makes the config's paths absolute, so that a resume works from any folder."""
    if cfg.data.name != "demo" and (cfg.data.root or cfg.data.name != "custom"):
        root = cfg.data.root or f"datasets/{cfg.data.name}"
        cfg.data.root = os.path.abspath(os.path.expanduser(root))  # a config file may say ~/
    if isinstance(cfg.data, CustomDataConfig) and cfg.data.splits_of:
        cfg.data.splits_of = os.path.abspath(os.path.expanduser(cfg.data.splits_of))
    if cfg.init:
        cfg.init = os.path.abspath(weights_file(cfg.init))
    if isinstance(cfg.model.pretrained, str) and os.path.exists(cfg.model.pretrained):
        cfg.model.pretrained = os.path.abspath(cfg.model.pretrained)
    if cfg.baseline not in BASELINES:
        cfg.baseline = os.path.abspath(cfg.baseline)


def run_length(cfg: Config, data_set: DataSet, images_per_step: int) -> int:
    """Counts the steps of train.epochs, or else of about PASSES passes over every image."""
    steps_an_epoch = len(data_set.train) / images_per_step
    if cfg.train.epochs:
        return math.ceil(cfg.train.epochs * steps_an_epoch)
    area = float(np.median([math.prod(size) for size in image_sizes(data_set.train)]))
    area *= scale_of(cfg.data) ** 2
    crops_an_image = np.clip(area / math.prod(crop_size(cfg.data.crop)), 1, MOST_CROPS_AN_IMAGE)
    steps = 50 * math.ceil(PASSES * crops_an_image * steps_an_epoch / 50)
    return min(max(steps, FEWEST_STEPS), MOST_STEPS)


def balanced_weights(data_set: DataSet) -> list[float]:
    """Weighs the classes by ENet's rule, scaled so that the mean pixel weighs 1."""
    source, counts = data_set.train, np.zeros(IGNORE + 1)
    for index in range(0, len(source), math.ceil(len(source) / WEIGHT_SAMPLES)):
        counts += histogram(source.load_mask(index))
    counts = counts[: len(data_set.classes)] + 1
    shares = counts / counts.sum()
    weights = 1 / np.log(1.02 + shares)  # the rarest is within 36 times the most common
    return [round(float(weight), 3) for weight in weights / (weights @ shares)]


def _require_a_variance(cfg: Config, ranks: int) -> None:
    stride = cfg.model.output_stride
    images = cfg.data.batch * (ranks if cfg.bn.name.endswith("_sync") else 1)
    if images == 1 and max(crop_size(cfg.data.crop)) <= stride and not cfg.bn.frozen:
        raise UserError(
            f"data.crop={cfg.data.crop} with data.batch=1 leaves batch norm one value a channel. "
            f"Use data.crop={2 * stride} or more, data.batch=2, or bn.frozen=true."
        )
