"""Chooses the settings that follow from the data and the run's length, each with its reason."""

import math
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import cuda

from leanseg.choices import CUSTOM, DESIGNS, DINOV2, HEADS, SMP, TIMM
from leanseg.config.data import CUSTOM_SCALE, DataConfig, crop_size
from leanseg.config.load import typed_keys
from leanseg.config.schema import Config, OptimConfig
from leanseg.data.io.scaling import fitted_size, scaled_size
from leanseg.data.source import DataSet, Profile
from leanseg.engine.records.weights import is_leanseg_model, read_info, weights_file
from leanseg.engine.training.loader_settings import scale_of
from leanseg.errors import UserError
from leanseg.tables import text_table
from leanseg.wording import counted, printable

CPU_CROP = 256
IMAGE_TO_CROP = 1.2  # sides. The image is then larger than most crops, so few are padded
# In cells of the logits, the least widths of the median class, the lower quartile and the thinnest.
MEDIAN_CELLS, QUARTILE_CELLS, THINNEST_CELLS = 10, 5, 1
MAP_CROPS = 4  # an image that holds more than this many crops cannot be seen as a whole
SCALE_STEP, SMALLEST_SCALE = 0.05, 0.1
FAST_RATE, FAST_STEPS = 1e-3, 1000
HEAD_RATE = 2e-3  # the highest with AdamW
DINOV2_RATE, LOWEST_DINOV2_RATE, DINOV2_DECAY, DINOV2_MULTIPLIER = 1e-4, 2e-5, 0.8, 20.0
CLASSIFIER_RATE, CLASSIFIER_GAIN = 1e-2, 5  # the highest of each
MEMORY_SHARE, LOWEST_BETA2 = 0.04, 0.95  # Adam's second moment spans this share of the run
LONG_STEPS = 5000  # from here on, a run has the usual momentum and schedule
SHORT_MOMENTUM, SHORT_POWER = 0.8, 0.5
MOST_BATCHES = 32  # of recalibration


class Decision(NamedTuple):
    """A key's value, and why it was chosen."""

    value: Any
    reason: str


def crop(cfg: Config, data_set: DataSet) -> Decision:
    """Takes the device's usual crop, but no larger a one than the images fill."""
    on_cpu = cfg.train.device == "cpu" or not (cfg.train.device == "cuda" or cuda.is_available())
    most = CPU_CROP if on_cpu else DataConfig.crop
    if data_set.profile:
        size = fitted_size(*data_set.profile.small_size, cfg.data.longer_side)
        height, width = scaled_size(*size, scale_of(cfg.data))
        filled = min(math.sqrt(height * width), 1.5 * min(height, width))  # a strip fills less
        if (side := 32 * math.ceil(filled / 32)) < most:
            return Decision(side, f"a larger crop of a {width}×{height} image would add padding")
    return Decision(most, "a CPU learns sooner from small crops" if on_cpu else "usual on a GPU")


def augmentation(cfg: Config, data_set: DataSet) -> Decision:
    """Mirrors and relights crops. Where the images have no "up", it turns them too."""
    light = {"name": "RandomBrightnessContrast", "brightness_limit": 0.2, "contrast_limit": 0.2}
    mirror, light = {"name": "HorizontalFlip", "p": 0.5}, light | {"p": 0.5}
    if data_set.profile is None:
        return Decision([mirror, light], "no turns: the images have not been measured")
    if data_set.profile.is_upright:
        return Decision([mirror, light], "no turns: the images' tops and bottoms differ")
    height, width = crop_size(cfg.data.crop)
    alike = "the images' tops are like their bottoms"
    if height != width:
        return Decision([mirror, {"name": "VerticalFlip"}, light], f"with vertical flips: {alike}")
    return Decision([{"name": "D4", "p": 1.0}, light], f"with turns: {alike}")


def image_scale(cfg: Config, data_set: DataSet) -> Decision:
    """Shrinks images until a crop shows most of one, or until their classes would be too thin."""
    data, profile = cfg.data, data_set.profile
    if data.longer_side:
        return Decision(1.0, "data.longer_side sets the size")
    if data.scale != list(CUSTOM_SCALE) or "data.scale" in typed_keys(cfg):
        return Decision(1.0, "data.scale sets the scale")
    if cfg.init and is_leanseg_model(weights_file(cfg.init)):
        first = read_info(cfg.init)
        if first.classes == data_set.classes:
            return Decision(first.image_scale or 1.0, "as in the model given by init=")
    if data.crop == "auto":
        return Decision(1.0, "data.crop=auto fits the crop to the images instead")
    if profile is None:
        return Decision(1.0, "no class has been measured")
    height, width = profile.small_size
    size = f"{width}×{height}"
    fitting = IMAGE_TO_CROP * math.sqrt(math.prod(crop_size(data.crop)) / (height * width))
    if fitting > 1 - 2 * SCALE_STEP:
        return Decision(1.0, f"a crop holds most of a {size} image as it is")
    # Networks from elsewhere are taken to have a decoder, as most do.
    has_decoder = cfg.model.name in ("auto", "unet", "deeplab_plus", SMP, CUSTOM)
    has_decoder &= not (cfg.model.name == "deeplab_plus" and cfg.backbone.name in DINOV2)
    stride = 4 if has_decoder else cfg.model.output_stride
    least, thin = _least_scale(profile, stride)
    if fitting >= least:
        return Decision(_rounded(fitting), f"a crop then holds most of a {size} image")
    if (IMAGE_TO_CROP * least / fitting) ** 2 > MAP_CROPS:
        least *= 2  # there is less to gain, so less detail is given up
    name, across = data_set.classes[thin], max(1, profile.widths[thin])
    reason = f'smaller would blur classes such as "{name}", about {across:.0f} pixels wide'
    return Decision(1.0 if least > 1 - 2 * SCALE_STEP else _rounded(least), reason)


def _least_scale(profile: Profile, stride: int) -> tuple[float, int]:
    """Finds the least scale that blurs no class but the most common, and the class that sets it."""
    present = [label for label, share in enumerate(profile.shares) if share]
    others = [label for label in present if label != np.argmax(profile.shares)] or present
    thin_first = sorted(others, key=lambda label: profile.widths[label])
    limits = (
        (THINNEST_CELLS, thin_first[0]),
        (QUARTILE_CELLS, thin_first[len(thin_first) // 4]),
        (MEDIAN_CELLS, thin_first[(len(thin_first) - 1) // 2]),
    )
    return max((cells * stride / max(1, profile.widths[label]), label) for cells, label in limits)


def _rounded(scale: float) -> float:
    return max(SMALLEST_SCALE, round(SCALE_STEP * round(scale / SCALE_STEP), 2))


def dice(cfg: Config, data_set: DataSet) -> Decision:
    if "loss" in cfg.from_python:
        return Decision(0.0, "loss= is the whole loss")
    reason = "Dice counts every class alike"
    if data_set.profile:
        shares = zip(data_set.profile.shares, data_set.classes, strict=True)
        share, name = min(pair for pair in shares if pair[0])
        reason += f', and "{name}" has {100 * share:.2g}% of the pixels'
    return Decision(1.0, reason)


def rate(cfg: Config, _: DataSet) -> Decision:
    """Raises the rate for timm's A1 weights, which are large beside Adam's steps of fixed size."""
    design, steps = DESIGNS.get(cfg.backbone.name), cfg.train.steps
    if _is_dinov2(cfg):
        value = max(LOWEST_DINOV2_RATE, DINOV2_RATE * min(1, math.sqrt(FAST_STEPS / steps)))
        return Decision(float(f"{value:.2g}"), f"keeps DINOv2's features over {_length(cfg)}")
    is_own = cfg.backbone.source != TIMM and cfg.model.name != CUSTOM
    weights = design.imagenet if design and is_own and cfg.model.pretrained is True else ""
    if cfg.init or not weights.endswith(".a1_in1k"):
        return Decision(OptimConfig.lr, "a careful rate, which suits most weights")
    value = max(OptimConfig.lr, FAST_RATE * min(1, math.sqrt(FAST_STEPS / steps)))
    return Decision(float(f"{value:.2g}"), f"for {_length(cfg)} from {weights}")


def _length(cfg: Config) -> str:
    return f"{'an estimated ' * bool(cfg.train.time)}{counted(cfg.train.steps, 'step')}"


def _is_dinov2(cfg: Config) -> bool:
    """Whether the backbone is a DINOv2 that has been trained."""
    return cfg.backbone.name in DINOV2 and bool(cfg.model.pretrained or cfg.init)


def layer_decay(cfg: Config, _: DataSet) -> Decision:
    if _is_dinov2(cfg):
        return Decision(DINOV2_DECAY, "DINOv2's early layers already suit any image")
    return Decision(1.0, "only a pretrained DINOv2 needs it")


def head_multiplier(cfg: Config, _: DataSet) -> Decision:
    usual = Decision(OptimConfig.head_multiplier, "a new head learns faster than the backbone")
    if _is_dinov2(cfg):
        usual = Decision(DINOV2_MULTIPLIER, "a new head has far more to learn than DINOv2")
    if cfg.optim.lr * usual.value <= HEAD_RATE:
        return usual
    value = max(1.0, round(HEAD_RATE / cfg.optim.lr, 1))
    return Decision(value, f"keeps the head's learning rate near {HEAD_RATE:g}")


def classifier_gain(cfg: Config, _: DataSet) -> Decision:
    """Speeds up a new classifier. No norm follows it, so its weights have to grow."""
    head_rate = cfg.optim.lr * cfg.optim.head_multiplier
    if cfg.model.name not in HEADS or cfg.init or not head_rate:
        return Decision(1.0, "only leanseg's own heads get more, and not with init=")
    by_length = CLASSIFIER_GAIN * min(1, FAST_STEPS / cfg.train.steps)
    value = max(1.0, round(min(by_length, CLASSIFIER_RATE / head_rate), 1))
    return Decision(value, f"a new classifier has {_length(cfg)} to learn rare classes")


def beta2(cfg: Config, _: DataSet) -> Decision:
    value = min(OptimConfig.beta2, max(LOWEST_BETA2, 1 - 1 / (MEMORY_SHARE * cfg.train.steps)))
    return Decision(round(value, 3), "the first steps' large gradients do not slow the later ones")


def momentum(cfg: Config, _: DataSet) -> Decision:
    value = _by_length(cfg, SHORT_MOMENTUM, OptimConfig.momentum)
    return Decision(value, "the shorter the run, the more quickly its gradients change")


def power(cfg: Config, _: DataSet) -> Decision:
    if cfg.optim.schedule != "poly":
        return Decision(OptimConfig.power, "only the poly schedule uses it")
    value = _by_length(cfg, SHORT_POWER, OptimConfig.power)
    return Decision(value, "the shorter the run, the longer its learning rate stays high")


def _by_length(cfg: Config, short: float, usual: float) -> float:
    return round(float(np.interp(cfg.train.steps, (FAST_STEPS, LONG_STEPS), (short, usual))), 2)


def recalibration(cfg: Config, _: DataSet) -> Decision:
    if cfg.bn.frozen:
        return Decision(0, "bn.frozen keeps the statistics")
    batches = min(MOST_BATCHES, math.isqrt(cfg.train.steps))
    return Decision(batches, "batches that renew the norms' statistics before a validation")


RULES: dict[str, Callable[[Config, DataSet], Decision]] = {
    "data.crop": crop,
    "data.image_scale": image_scale,
    "data.augment": augmentation,
    "loss.dice": dice,
    "optim.lr": rate,
    "optim.layer_decay": layer_decay,
    "optim.head_multiplier": head_multiplier,
    "optim.classifier_gain": classifier_gain,
    "optim.momentum": momentum,
    "optim.beta2": beta2,
    "optim.power": power,
    # Adam's steps ignore the gradient's scale, so the limit only evens the batches out.
    "optim.clip": lambda *_: Decision(1.0, "one hard batch does not outweigh the others"),
    "train.recalibrate": recalibration,
}


def decide(cfg: Config, data_set: DataSet, *keys: str) -> dict[str, Decision]:
    """Sets those of `keys` that are `auto`. A rule may need those before it in RULES."""
    decisions = {}
    for key in keys:
        section, name = key.split(".")
        # data.crop=auto asks for the largest that fits, which is no matter for a rule.
        if getattr(getattr(cfg, section), name) == (None if key == "data.crop" else "auto"):
            if section == "optim" and cfg.optim.name != "adamw":
                decisions[key] = Decision(getattr(OptimConfig, name), "only AdamW has a rule")
            else:
                decisions[key] = RULES[key](cfg, data_set)
            setattr(getattr(cfg, section), name, decisions[key].value)
    if cfg.data.longer_side and cfg.data.image_scale not in (1, "auto"):
        raise UserError("data.longer_side and data.image_scale both set the size. Leave one out.")
    return decisions


def say_decisions(decisions: dict[str, Decision]) -> None:
    """Prints each choice beside its reason."""

    def shown(value: Any) -> str:
        return "[...]" if isinstance(value, list) else value if type(value) is str else f"{value:g}"

    rows = [[f"{key}={shown(one.value)}", printable(one.reason)] for key, one in decisions.items()]
    if rows:
        print("Chosen for this data, unless you set them:")
        print(textwrap.indent(text_table(rows), "  "))
