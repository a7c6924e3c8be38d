"""The activations, in the form that the kernels apply and invert."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = ("relu", "leaky_relu", "elu", "identity")


class _Precision(NamedTuple):
    relu_shift: int  # ReLU stores a negative z as z·2^-relu_shift
    reach: float  # how many times larger than γ·x̂ the rest of z may be
    elu_reach: float  # the same for exp(-z), which magnifies rounding when ELU is inverted


# The reaches keep x̂'s error under 1e-3 in float32, 1e-2 in float16 and 3e-2 in bfloat16.
PRECISIONS = {
    torch.float64: _Precision(100, 1000.0, 1e5),
    torch.float32: _Precision(40, 1000.0, 8000.0),
    torch.float16: _Precision(14, 24.0, 24.0),
    torch.bfloat16: _Precision(40, 8.0, 8.0),
}


def residue_floor(dtype: torch.dtype) -> float:
    """A channel whose rms is below this holds only what is left of ReLU's tiny negatives.

    It is 2¹² times their scale, which leaves room for the weights that they have been through.
    float16 has no floor: its tiny negatives are as large as real values.
    """
    return 0.0 if dtype is torch.float16 else 2.0 ** (12 - PRECISIONS[dtype].relu_shift)


class Activation(NamedTuple):
    """Where z > 0, y = z. Elsewhere y = stored_slope·z, or α·(exp(z) − 1) for ELU."""

    elu: bool
    stored_slope: float  # α for ELU
    inverse_slope: float  # 1 / stored_slope, or 0 where a true zero is stored
    gradient_slope: float  # dy/dz where z ≤ 0: 0 for ReLU, whatever is stored. Unused for ELU
    reach: float
    elu_reach: float
    floor: float  # below this |z|, the stored value is subnormal and has lost bits
    residue_floor: float  # a channel of x with a lower rms counts as zeros

    @property
    def is_identity(self) -> bool:
        return not self.elu and self.gradient_slope == 1.0


def check_activation(name: str, param: float) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose one of {', '.join(ACTIVATIONS)}")
    if name in ("leaky_relu", "elu") and not 0 <= param < math.inf:
        raise ValueError(
            f"activation_param={param} makes {name} impossible to invert: use a value of 0 or more"
        )


@cache
def resolve_activation(
    name: str, param: float, dtype: torch.dtype, invertible: bool, exact_zeros: bool = False
) -> Activation:
    """`invertible` asks ReLU to keep its negative inputs, scaled far below rounding error.

    With `exact_zeros` it writes zeros all the same, and a reach of 0 keeps every channel.
    """
    check_activation(name, param)
    shift, reach, elu_reach = PRECISIONS[dtype]
    if name == "identity":
        stored = gradient = 1.0
    elif name == "relu" or param == 0:
        stored = gradient = 0.0
        if invertible and exact_zeros:
            reach = 0.0
        elif invertible:
            stored = 2.0**-shift
    else:
        stored = gradient = float(param)
    return Activation(
        elu=name == "elu" and param != 0,
        stored_slope=stored,
        inverse_slope=1 / stored if stored else 0.0,
        gradient_slope=gradient,
        reach=reach,
        elu_reach=elu_reach,
        floor=torch.finfo(dtype).smallest_normal / min(stored or 1.0, 1.0),
        residue_floor=residue_floor(dtype),
    )


def activate_(z: Tensor, name: str, param: float) -> Tensor:
    """The stock operator, in place."""
    if name == "relu":
        return F.relu(z, inplace=True)
    if name == "leaky_relu":
        return F.leaky_relu(z, param, inplace=True)
    if name == "elu":
        return F.elu(z, param, inplace=True)
    return z
