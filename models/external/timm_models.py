"""Making timm's networks by name, with or without their weights. It imports timm only on use."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from leanseg.errors import UserError, is_out_of_memory

Make = Callable[..., nn.Module]  # takes further arguments of timm.create_model
# With these, a transformer that is published for one image size takes any.
_ANY_SIZE: tuple[dict[str, bool], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
)
_UNUSUAL_SEED = 0x1EA45E6
# The last two allow research alone, which their names do not show.
_NON_COMMERCIAL = re.compile(r"\bnc\b|non-?commercial|research|apple-amlr|seer-license", re.I)


def published(name: str) -> Any:
    """Looks up timm's record of a network's weights. Every name for timm must pass here.

    timm would read a name such as `hf-hub:...` as a place to get a network's description from.
    """
    import timm

    architecture, _, tag = name.partition(".")
    if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and timm.is_model(architecture)):
        close = difflib.get_close_matches(architecture, timm.list_models(), 3)
        guess = f"Did you mean {' or '.join(close)}? " if close else ""
        raise UserError(
            f"timm {timm.__version__} has no network called {name}. {guess}"
            "timm.list_models() lists them."
        )
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        names = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise UserError(f"timm has no weights tagged {tag} for it: choose {names}") from None


class Record(NamedTuple):
    """The normalisation and the licence that are published with a set of weights."""

    mean: tuple[float, ...]  # that they expect, for 8-bit pixels
    std: tuple[float, ...]
    licence: str = ""

    @classmethod
    def from_timm(cls, fields: Mapping[str, Any]) -> Self:
        """Reads timm's `pretrained_cfg`, which is for pixels from 0 to 1."""
        mean, std = (tuple(round(255.0 * v, 4) for v in fields[key]) for key in ("mean", "std"))
        if not (len(mean) == len(std) and all(map(math.isfinite, mean + std)) and min(std) > 0):
            raise ValueError(f"{mean} and {std} are no mean and deviation")
        return cls(mean, std, str(fields.get("license") or ""))

    @property
    def is_non_commercial(self) -> bool:
        return _NON_COMMERCIAL.search(self.licence) is not None


def normalisation(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation that a timm network's weights expect, for 8-bit pixels."""
    return Record.from_timm(vars(published(name)))[:2]


def first_that_builds(make: Make, name: str, *choices: dict[str, Any]) -> tuple[nn.Module, Any]:
    """Builds a network with the first choice of arguments that timm takes, and returns both."""
    sizes = _ANY_SIZE if published(name).fixed_input_size else ({},)
    for options in (choice | size for choice in choices for size in sizes):
        try:
            return make(**options), options
        except Exception as error:  # each family refuses an argument in its own way
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    raise UserError(f"{name} cannot serve as this model's backbone ({cause}). Choose another.")


def fitted_weights(make: Make, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fits a classifier's weights to what `make` builds. Raises ValueError if they do not fit.

    timm renames them, and adapts them to the bands. For some families it also passes over missing
    ones in silence, which shows in a tensor that still has its random start.
    """
    built = []
    for options in ({}, {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": state}}):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_UNUSUAL_SEED)
            try:
                built.append(make(**options).state_dict())
            except (RuntimeError, KeyError, AssertionError) as error:
                raise ValueError(" ".join(str(error).split())[:200]) from None
    fresh, loaded = built
    for key, value in fresh.items():
        is_random = key.endswith("weight") and value.dim() > 1 and value.min() < value.max()
        if is_random and torch.equal(value, loaded[key]):
            raise ValueError(f"{key} is missing")
    return loaded
