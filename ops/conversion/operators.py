"""What conversion knows about PyTorch's operators. One that is not listed counts as unsafe."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
NORMS = _names("batch_norm group_norm instance_norm layer_norm")
VIEWS = _names(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim "
    "contiguous expand expand_as narrow select getitem chunk split unbind "
    "float double half bfloat16"  # views when the dtype is that already
)
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d")
_MAX_POOLS = _names(
    "max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
)

# These cannot be inverted, and backward needs their input. In place, they save a copy of it.
KEEP_INPUT_IN_PLACE = _names("silu hardswish relu6 hardtanh mish hardsigmoid")
_ACTIVATIONS = KEEP_INPUT_IN_PLACE | _names("relu leaky_relu elu")

# Backward holds on to the first argument, or to the result, whatever the norms around them do.
KEEP_INPUT = (
    CONVOLUTIONS
    | _MAX_POOLS
    | KEEP_INPUT_IN_PLACE
    | _names("linear gelu prelu avg_pool2d avg_pool3d group_norm layer_norm")
)
KEEP_OUTPUT = _names("relu sigmoid tanh softmax")

# What these do to ReLU's tiny negatives; negatives.py has the argument.
GATES = _names("sigmoid hardsigmoid softmax")
ABSORB_TINY = GATES | {"log_softmax"}
MAXIMA = _MAX_POOLS | _names("amax")
MEAN_INTERPOLATIONS = _names("nearest nearest-exact linear bilinear trilinear area")
MOVE_OR_AVERAGE = (
    (VIEWS - {"double"})  # a norm in float64 would take float32's negatives for real values
    | DROPOUTS
    | _names(
        "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
        "adaptive_avg_pool3d mean cat concat stack pad clone pixel_shuffle pixel_unshuffle "
        "channel_shuffle"
    )
)
# Near 0, these and their derivatives are continuous.
PASS_TINY = (
    MOVE_OR_AVERAGE
    | CONVOLUTIONS
    | _names("linear add sub mul interpolate silu hardswish gelu mish tanh")
)

_KNOWN = ABSORB_TINY | MAXIMA | PASS_TINY | NORMS | KEEP_INPUT | KEEP_OUTPUT
# These never return a view of an argument. Dropout does, when it has nothing to drop.
FRESH = (_KNOWN | _names("leaky_relu elu div sum")) - VIEWS - DROPOUTS

# Every spelling of the operators that a layer can fuse, and of the metadata that a Pending tensor
# has. Looked up by object at run time: torch.compile cannot read a function's name.
FUSABLE = {
    getattr(owner, name): name
    for owner in (torch, F, torch.Tensor)
    for stem in ("add", *_ACTIVATIONS)
    for name in (stem, f"{stem}_", f"__{stem}__", f"__i{stem}__", f"__r{stem}__")
    if hasattr(owner, name)
}
WEIGHTED = tuple(getattr(F, name) for name in (*sorted(CONVOLUTIONS), "linear"))
# What backward may repeat instead of keeping the result: see rebuilt.py.
CHEAP = KEEP_INPUT_IN_PLACE | _names("gelu prelu mul add interpolate pad cat concat avg_pool2d")
KEEP_OTHER_OPERANDS = CONVOLUTIONS | _names("mul prelu")
REPEATABLE = {
    getattr(owner, name): stem
    for owner in (torch, F, torch.Tensor)
    for stem in CHEAP | CONVOLUTIONS
    for name in (stem, f"__{stem}__", f"__r{stem}__")
    if hasattr(owner, name)
}
METADATA = (
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel")),
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
)


@cache
def overridable() -> frozenset[object]:
    """torch.compile lets a Pending tensor intercept only these: not F.relu_ or F.hardswish."""
    groups = torch.overrides.get_overridable_functions().values()
    return frozenset(function for group in groups for function in group)


def identify(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, bool]:
    """The operator's name, the same for all its spellings, and whether it works in place."""
    if name.startswith("__"):
        name = name.strip("_")
        if name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "ixor"):
            return name[1:], True
        return {"radd": "add", "rmul": "mul"}.get(name, name), name == "setitem"
    # len(), because torch 2.11's compiler cannot trace bool() of a tuple, and would not fuse.
    asked = kwargs.get("inplace") or (name in _ACTIVATIONS and len(args) > 0 and args[-1] is True)
    return name.removesuffix("_"), name.endswith("_") or bool(asked)


def invertible_activation(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, float] | None:
    """The layer's `activation` and `activation_param` for this call, if it has them."""
    if name == "relu":
        return "relu", 0.0
    if name not in ("leaky_relu", "elu"):
        return None
    key, default = ("alpha", 1.0) if name == "elu" else ("negative_slope", 0.01)
    if any(not isinstance(extra, bool) for extra in args[2:]) or set(kwargs) - {key, "inplace"}:
        return None
    param = args[1] if len(args) > 1 else kwargs.get(key, default)
    if not isinstance(param, int | float) or param < 0:
        return None
    return (name, float(param)) if param else ("relu", 0.0)


def is_plain_sum(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return name == "add" and len(args) == 2 and not kwargs and args[0] is not args[1]
