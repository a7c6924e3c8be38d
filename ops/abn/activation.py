"""The activations, in the form that the kernels apply and invert."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = ("relu", "leaky_relu", "elu", "identity")
ACT_RELU, ACT_LEAKY_RELU, ACT_ELU, ACT_NONE = ACTIVATIONS


# The two reaches keep x̂'s error under 1e-3 in float32, 1e-2 in float16 and 3e-2 in bfloat16.
PRECISIONS = {
    torch.float64: (1000.0, 1e5),
    torch.float32: (1000.0, 8000.0),
    torch.float16: (24.0, 24.0),
    torch.bfloat16: (8.0, 8.0),
}
_LEAST_SLOPE = torch.finfo(torch.float32).smallest_normal  # the kernels must hold its inverse


class Activation(NamedTuple):
    """An activation: y = z where z > 0, and else slope·z, or slope·(exp(z) − 1) for ELU."""

    elu: bool
    slope: float
    inverse_slope: float  # 0 where the activation cannot be inverted
    reach: float  # how many times larger than γ·x̂ the rest of z may be
    elu_reach: float  # the same for exp(-z), which magnifies rounding when ELU is inverted
    floor: float  # below this |z|, the stored y is subnormal and has lost bits

    @property
    def is_identity(self) -> bool:
        return not self.elu and self.slope == 1.0


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def activation_name(name: str) -> str:
    """Turns mapillary/inplace_abn's "none" into "identity"."""
    return ACT_NONE if name == "none" else name


def check_activation(name: str, param: float) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose one of {', '.join(ACTIVATIONS)}")
    if name in ("leaky_relu", "elu") and not 0 <= param < math.inf:
        raise ValueError(
            f"activation_param={param} makes {name} impossible to invert: use a value of 0 or more"
        )


@lru_cache(maxsize=256)
def resolve_activation(name: str, param: float, dtype: torch.dtype) -> Activation:
    check_activation(name, param)
    slope = {"identity": 1.0, "relu": 0.0}.get(name, float(param))
    return Activation(
        name == "elu" and slope != 0,
        slope,
        1 / slope if slope >= _LEAST_SLOPE else 0.0,
        *PRECISIONS[dtype],
        torch.finfo(dtype).smallest_normal / min(slope or 1.0, 1.0),
    )


def activate_(z: Tensor, name: str, param: float) -> Tensor:
    """Applies the activation in place, with torch's own operator."""
    if name == "relu":
        return F.relu(z, inplace=True)
    if name == "leaky_relu":
        return F.leaky_relu(z, param, inplace=True)
    if name == "elu":
        return F.elu(z, param, inplace=True)
    return z
