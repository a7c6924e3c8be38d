"""Runs stored weights with the margin or the padding that they were trained with, or without.

Weights that were trained without have learnt to make up for the stretch, and their masks would get
worse. A key of the state dict marks the others.
"""

from typing import Any

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone
from leanseg.models.external.margins import margins_in

MARK = "trained_with_margin"


def store_padding_in_weights(model: Any) -> None:
    """Makes a model write the mark and read it. Weights without it switch a margin off."""
    if model.padding or margins_in(model):
        model.register_state_dict_post_hook(_write_mark)
        model.register_load_state_dict_pre_hook(_read_mark)


def trained_at(model: nn.Module, crop: tuple[int, int]) -> None:
    """Tells a model its training crop, once any stored weights are loaded.

    Padding changes nothing at a crop that is a multiple, so such weights have it with no mark.
    """
    if isinstance(backbone := getattr(model, "backbone", None), Backbone):
        backbone.crop = crop
    own = vars(model)
    if own.get("padding") and own["padding"].changes(*crop) and not own.setdefault(MARK, True):
        own["padding"] = None


def _write_mark(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if margins_in(model) or vars(model).get(MARK):
        state[prefix + MARK] = torch.tensor(True)


def _read_mark(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    vars(model)[MARK] = is_marked = state.pop(prefix + MARK, None) is not None
    if not is_marked and (parts := margins_in(model)):
        for part in parts:
            vars(part)["margin"] = None
        if hasattr(model, "choose_intake"):  # it may now need padding of another kind
            model.choose_intake()
