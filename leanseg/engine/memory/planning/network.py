"""Chooses the head, the backbone and the crop that the user has not named."""

import time

import torch

from leanseg.choices import CUSTOM, DINOV2
from leanseg.config.data import crop_size
from leanseg.config.load import typed_keys
from leanseg.config.schema import BackboneConfig, Config, ModelConfig
from leanseg.data.source import DataSet
from leanseg.engine.device import DTYPES, pick_device, pick_precision
from leanseg.engine.memory.planning.recipe import Decision, decide
from leanseg.engine.records.weights import is_leanseg_model, read_info, weights_file
from leanseg.errors import UserError

BEST, QUICK = "dinov2_small", "resnet18"
HIGHEST_RATE = 3e-4  # that BEST is given
FEWEST_STEPS = 200  # if BEST would make fewer within train.time, QUICK learns more
# A U-Net's step takes as long as this many of the matrix products in BEST's MLP.
PRODUCTS = {BEST: 300, QUICK: 105}
LIGHTER = {  # the keys of `model` that go with QUICK
    "output_stride": Decision(32, "quicker; the head adds the detail"),
    "head_channels": Decision(128, "a narrower head makes more steps in the same time"),
}


def choose_network(cfg: Config, data_set: DataSet) -> dict[str, Decision]:
    """Sets the network's keys that init= decides or that are `auto`, and the crop if it is null."""
    _follow_initial_model(cfg)
    decisions = decide(cfg, data_set, "data.crop")
    if cfg.model.name == "auto":
        head = Decision("unet", "it draws thin shapes and edges at full resolution")
        if cfg.init:
            head = Decision(ModelConfig.name, "the usual one to go with init=")
        elif cfg.bn.frozen:
            head = Decision(ModelConfig.name, "the U-Net has too many new norms for bn.frozen")
        decisions["model"], cfg.model.name = head, head.value
    if cfg.backbone.name == "auto" and cfg.model.name == CUSTOM:
        cfg.backbone.name = BackboneConfig.name  # which is not used
    elif cfg.backbone.name == "auto":
        decisions["backbone"] = backbone = _backbone(cfg)
        cfg.backbone.name = backbone.value
        for name, lighter in LIGHTER.items() if backbone.value == QUICK else ():
            is_default = getattr(cfg.model, name) == getattr(ModelConfig, name)
            if is_default and f"model.{name}" not in typed_keys(cfg):
                decisions[f"model.{name}"] = lighter
                setattr(cfg.model, name, lighter.value)
    return decisions


def _backbone(cfg: Config) -> Decision:
    pretrained = cfg.model.pretrained
    if cfg.model.name != "unet" or cfg.init or isinstance(pretrained, str):
        return Decision(BackboneConfig.name, "the usual one for this head or these first weights")
    if not pretrained:
        return Decision(QUICK, "a small convolutional network learns soonest from random weights")
    if cfg.optim.name != "adamw" or (cfg.optim.lr != "auto" and cfg.optim.lr > HIGHEST_RATE):
        return Decision(BackboneConfig.name, f"{BEST} needs AdamW, and a low learning rate")
    needed = FEWEST_STEPS if cfg.train.steps == "auto" else min(FEWEST_STEPS, cfg.train.steps)
    if cfg.train.seconds and (steps := steps_in_time(cfg, BEST)) < needed:
        return Decision(QUICK, f"{BEST} would make only about {steps} steps in train.time")
    return Decision(BEST, "its pretrained features need few labelled images")


def steps_in_time(cfg: Config, backbone: str) -> int:
    """Roughly how many steps fit in train.time, from the device's speed at one matrix product.

    Any other backbone than QUICK counts as BEST.
    """
    device, width = pick_device(cfg), DINOV2[BEST].width
    height, across = crop_size(cfg.data.crop)
    images = (2 if cfg.data.batch == "auto" else cfg.data.batch) * cfg.train.accumulate
    tokens, times = 16384 if device.type == "cuda" else 1024, []
    x, weight = (
        torch.ones(shape, dtype=DTYPES[pick_precision(cfg, device)], device=device)
        for shape in ((tokens, width), (width, 4 * width))
    )
    for _ in range(4):
        start = time.perf_counter()
        (x @ weight)[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    cells = images * height * across / (16 if backbone == QUICK else cfg.model.output_stride) ** 2
    step = PRODUCTS.get(backbone, PRODUCTS[BEST]) * min(times) * cells
    return max(1, int((cfg.train.seconds or 0) * tokens / step))


def _follow_initial_model(cfg: Config) -> None:
    """Takes the network's keys from the leanseg model that init= names, unless they were typed."""
    if not cfg.init:
        return
    given, path = typed_keys(cfg), weights_file(cfg.init)
    cfg.init = str(path)
    for section in ("model", "backbone"):
        if getattr(cfg, section).name == "auto":  # typed or not, that names nothing
            given -= {section, f"{section}.name"}
    names_network = "experiment" in given and {cfg.model.name, cfg.backbone.name} != {"auto"}
    if names_network or not is_leanseg_model(path):
        return
    spec = read_info(path).spec
    if CUSTOM in (spec.head, cfg.model.name):
        if cfg.model.name != CUSTOM:
            raise UserError(f"{path} is a network of your own: name it, with model=custom.")
        return
    source, _, backbone = spec.backbone.rpartition(":")
    if not {"backbone", "backbone.name"} & given:
        cfg.backbone.source = source or BackboneConfig.source
    if not {"model", "model.name"} & given:
        cfg.model.arch = spec.smp_arch
    for key, value in {
        "model.name": spec.head.partition(":")[0],
        "backbone.name": backbone,
        "model.output_stride": spec.output_stride,
        "model.aux": spec.aux,
        "model.head_channels": spec.head_channels,
        "bn.activation": spec.activation,
        "bn.activation_param": spec.activation_param,
    }.items():
        section, name = key.split(".")
        typed = key.removesuffix(".name")
        if not {key, typed} & given and getattr(getattr(cfg, section), name) != value:
            setattr(getattr(cfg, section), name, value)
            print(f"{typed}={value}, as in the model given by init=.")
