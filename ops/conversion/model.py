"""`convert`, `revert` and `conversion_report`."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from leanseg.ops.conversion.forwards import Converted, Synchronised
from leanseg.ops.conversion.report import ConversionReport
from leanseg.ops.conversion.stock import make_stock
from leanseg.ops.modules import ABN
from leanseg.ops.runtime.torch_private import (
    CAN_RECORD,
    CAN_REVERT,
    BatchNorm,
    NormBase,
    has_forward_hook,
    remove_forward_hook,
)

Model = TypeVar("Model", bound=nn.Module)

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS_FOR_A_NORM = 4  # a network with more of those layers for each norm has few norms


def convert(model: Model, /, *example: Any, **keywords: Any) -> Model:
    """Makes the model keep less for backward, in place, and returns it.

    Its class, code, state-dict keys and parameter objects stay the same. What to keep is decided
    from each pass as it runs, so example arguments are not needed.
    """
    _check_is_module(model, "convert")
    if counts := few_norms(model):
        warnings.warn(
            f"leanseg: this model has {counts}, so convert drops only what else is cheap to make "
            "again. To save more, run its forward pass under "
            "`with leanseg.ops.recomputing(model):`.",
            stacklevel=2,
        )
    return apply_conversion(model)


def few_norms(model: nn.Module) -> str:
    """Counts a model's batch norms and layers, in words. Empty unless the norms are few."""
    norms = sum(isinstance(module, NormBase) for module in model.modules())
    layers = sum(isinstance(module, _WEIGHTED) for module in model.modules())
    return f"{norms} batch norms for {layers} layers" * (layers > LAYERS_FOR_A_NORM * norms)


def apply_conversion(model: Model) -> Model:
    """`convert`, without advice. Parts are converted too, since one may be called alone."""
    undo_conversion(model)
    for module in model.modules() if CAN_RECORD else ():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if type(module).forward is nn.SyncBatchNorm.forward:
            Synchronised.install(module)
        elif module is model or (any(module.children()) and _has_forward(module)):
            Converted.install(module)
    return model


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, NormBase)


def stored_mark(module: nn.Module, *_: object) -> None:
    """The hook that stands for the conversion in an older pickle, until its first use."""
    if has_forward_hook(module, stored_mark):
        apply_conversion(module)


def undo_conversion(model: nn.Module) -> None:
    """Undoes `convert`, and leaves hand-placed layers as they are."""
    for module in model.modules():
        remove_forward_hook(module, stored_mark)
        Converted.remove(module)
        if isinstance(module, nn.SyncBatchNorm):
            Synchronised.remove(module)


def synchronise_norms(model: nn.Module) -> None:
    """Makes every batch norm take its statistics over all ranks, and leaves its own code alone."""
    for module in model.modules():
        if isinstance(module, ABN):
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        elif isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            Synchronised.remove(module)
            Synchronised.install(module)


def revert(model: Model) -> Model:
    """Undoes `convert` and makes hand-placed ABN layers stock, in place, and returns the model."""
    _check_is_module(model, "revert")
    layers = {name: part for name, part in model.named_modules() if isinstance(part, ABN)}
    if layers and not CAN_REVERT:
        raise RuntimeError("revert does not suit this torch: use leanseg.ops.ABN in the model")
    for name, layer in layers.items():
        if type(layer).forward is not ABN.forward:
            raise ValueError(
                f"{name or 'the model'} is a {type(layer).__name__}, a subclass of ABN with its "
                "own forward, which revert would lose: wrap the layer instead of subclassing it"
            )
    undo_conversion(model)
    for layer in layers.values():
        make_stock(layer)
    return model


def conversion_report(model: nn.Module) -> ConversionReport:
    """Says which of the model's batch norms run inside a converted module."""
    for module in model.modules():
        stored_mark(module)
    inside = {part for each in model.modules() if Converted.is_on(each) for part in each.modules()}
    norms = {name: part for name, part in model.named_modules() if isinstance(part, BatchNorm)}
    reason = "convert has not seen them" if CAN_RECORD else "this torch has changed"
    return ConversionReport(
        converted={name: type(norm).__name__ for name, norm in norms.items() if norm in inside},
        left_alone={name: reason for name, norm in norms.items() if norm not in inside},
    )


def _check_is_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, got {type(model).__name__}")
