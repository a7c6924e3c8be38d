"""The older ways in which mapillary/inplace_abn spells the layers' arguments."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Init = TypeVar("Init", bound=Callable[..., None])

ACT_RELU, ACT_LEAKY_RELU, ACT_ELU = "relu", "leaky_relu", "elu"
ACT_NONE = "identity"  # what a layer stores for "none", so that the two compare equal


def activation_name(name: Any) -> Any:
    return ACT_NONE if isinstance(name, str) and name == "none" else name


def param_for_slope(activation: str, slope: float) -> float:
    """The release that has `slope` applies it to leaky ReLU only: its ELU has α = 1."""
    return 1.0 if activation == ACT_ELU else slope


def older_arguments(*, synchronised: bool) -> Callable[[Init], Init]:
    """Wraps an `__init__`, whose own defaults could not tell which arguments were given."""

    def decorate(init: Init) -> Init:
        @wraps(init)
        def translate(self: Any, /, *args: Any, **kwargs: Any) -> None:
            if synchronised:
                args = _without_devices(args, kwargs)
            if len(args) > 4 and isinstance(args[4], str):
                _name_from_activation(args[4:], kwargs, synchronised)
                args = args[:4]
            if "slope" in kwargs:
                if len(args) > 6 or "activation_param" in kwargs:
                    raise TypeError("slope is an older name for activation_param: pass only one")
                activation = args[5] if len(args) > 5 else kwargs.get("activation", ACT_LEAKY_RELU)
                kwargs["activation_param"] = param_for_slope(activation, kwargs.pop("slope"))
            init(self, *args, **kwargs)

        return cast(Init, translate)

    return decorate


def _without_devices(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    devices = kwargs.pop("devices", None)
    if len(args) > 1 and isinstance(args[1], list | tuple | range | None):  # so it is not eps
        devices, args = args[1], (args[0], *args[2:])
    if devices is not None and len(devices) > 1:
        warnings.warn(
            "devices is ignored: this layer shares statistics between processes, and not between "
            "nn.DataParallel's threads. Use DistributedDataParallel, with one process a GPU.",
            stacklevel=3,
        )
    return args


def _name_from_activation(values: tuple[Any, ...], kwargs: dict[str, Any], group: bool) -> None:
    """Moves the fifth argument, which is an activation, and those after it into `kwargs`."""
    names = ("activation", "activation_param", "group")[: 3 if group else 2]
    problem = f"the fifth argument, {values[0]!r}, is read as the activation"
    if len(values) > len(names) or any(isinstance(value, str) for value in values[1:]):
        raise TypeError(
            f"{problem}, so only {' and '.join(names[1:])} can follow it, but got {values[1:]}: "
            "pass them by keyword"
        )
    for name, value in zip(names, values, strict=False):
        if name in kwargs and kwargs[name] != value:
            raise TypeError(
                f"{problem}, so {name} is both {value!r} and {kwargs[name]!r}: pass only one"
            )
        kwargs[name] = value
