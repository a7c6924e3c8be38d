"""`convert`, `revert` and `conversion_report`."""

import warnings
from collections import Counter, defaultdict
from typing import Any, TypeVar

from torch import nn

from leanseg.ops.conversion.hooks import Scope, remove_scopes
from leanseg.ops.conversion.layer import ConvertedNorm, Fusion, convert_norm, restore_norm
from leanseg.ops.conversion.planner import FusionPlan, plan_model
from leanseg.ops.conversion.report import ConversionReport
from leanseg.ops.conversion.stock import make_stock
from leanseg.ops.modules import ABN
from leanseg.ops.runtime.torch_private import CAN_CONVERT, CAN_REVERT, BatchNorm

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, /, *example: Any, **keywords: Any) -> Model:
    """Make the model's BatchNorms keep less for backward, in place, and return the model.

    Its class, code, state-dict keys and parameter objects stay the same. `conversion_report` says
    what was left alone, and why. Example arguments are needed only by a model that takes lists,
    dicts or optional arguments; their tensors' sizes and values are not used.
    """
    _check_is_module(model, "convert")
    undo_conversion(model)
    if not CAN_CONVERT:
        for norm in model.modules():
            if isinstance(norm, BatchNorm):
                norm.__dict__["_left_alone"] = "this torch has changed: see the warning at import"
        return model
    outcomes = plan_model(model, (example, keywords) if example or keywords else None)
    plans = {norm: plan for norm, plan in outcomes.items() if isinstance(plan, FusionPlan)}
    by_scope: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    if any(plan.is_source for plan in plans.values()):
        by_scope[model] = []
    for norm, plan in plans.items():
        by_scope[plan.callers[-1]].append(norm)
    scopes = {
        module: Scope(
            module,
            norms,
            {each for norm in norms for each in plans[norm].absorbers},
            module is model,
        )
        for module, norms in by_scope.items()
    }
    for norm, plan in plans.items():
        convert_norm(norm, Fusion(plan, scopes[plan.callers[-1]]))
    reasons = {norm: outcome for norm, outcome in outcomes.items() if isinstance(outcome, str)}
    for norm, reason in reasons.items():
        norm.__dict__["_left_alone"] = reason
    if len(reasons) > len(plans):
        [(reason, count)] = Counter(reasons.values()).most_common(1)
        warnings.warn(
            f"leanseg: convert left {len(reasons)} of {len(outcomes)} batch norms alone, so it "
            f"saves little. The main reason, for {count}: {reason}. Print conversion_report(model) "
            "for the rest.",
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undo `convert` and make hand-placed ABN layers stock, in place, and return the model."""
    _check_is_module(model, "revert")
    for name, module in model.named_modules():
        hand_placed = isinstance(module, ABN) and not isinstance(module, ConvertedNorm)
        if hand_placed and not CAN_REVERT:
            raise RuntimeError("revert does not suit this torch: use leanseg.ops.ABN in the model")
        if hand_placed and type(module).forward is not ABN.forward:
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, a subclass of ABN with its "
                "own forward, which revert would lose: wrap the layer instead of subclassing it"
            )
    undo_conversion(model)
    for module in model.modules():
        if isinstance(module, ABN):
            make_stock(module)
    return model


def conversion_report(model: nn.Module) -> ConversionReport:
    """What `convert` did to each of the model's BatchNorms. Print it for a summary."""
    converted, left_alone, exact_zeros = {}, {}, {}
    for name, module in model.named_modules():
        if isinstance(module, ConvertedNorm):
            converted[name] = str(module._fusion.pattern)
            if module._fusion.exact and module._fusion.pattern.activation == "relu":
                exact_zeros[name] = module._fusion.exact
        elif isinstance(module, BatchNorm):
            left_alone[name] = vars(module).get("_left_alone", "convert has not seen it")
    return ConversionReport(converted, left_alone, exact_zeros)


def _check_is_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, got {type(model).__name__}")


def undo_conversion(model: nn.Module) -> None:
    for module in model.modules():
        remove_scopes(module)
        vars(module).pop("_left_alone", None)
        if isinstance(module, ConvertedNorm):
            restore_norm(module)
