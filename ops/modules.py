"""The layers: act(bn(x) + residual), on stock operators or fused, alone or across ranks."""

import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from leanseg.ops.abn.activation import activation_name, check_activation
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.exchange import Group, copy_sharing_group, group_to_join
from leanseg.ops.abn.function import activated_norm, check_input, standard_activated_norm
from leanseg.ops.recompute.recorder import current_recorder
from leanseg.ops.runtime.torch_private import NormBase, no_function_modes, parameters_and_buffers
from leanseg.ops.stand_in import STAND_IN, StandIn, shows_stand_in

Init = TypeVar("Init", bound=Callable[..., None])


def _older_arguments(init: Init) -> Init:
    """Lets an `__init__` take mapillary/inplace_abn's older arguments, and `exact_zeros`."""

    @wraps(init)
    def translate(self: Any, /, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("exact_zeros", None)
        devices = kwargs.pop("devices", None)
        if len(args) > 1 and isinstance(args[1], list | tuple | range | None):  # so it is not eps
            devices, args = args[1], (args[0], *args[2:])
        if devices is not None and len(devices) > 1:
            warnings.warn(
                "devices is ignored: this layer shares statistics between processes, and not "
                "nn.DataParallel's threads. Use DistributedDataParallel, with one process a GPU.",
                stacklevel=2,
            )
        if len(args) > 4 and isinstance(args[4], str):
            args = (*args[:4], kwargs.pop("track_running_stats", True), *args[4:])
        if "slope" in kwargs:
            if len(args) > 6 or "activation_param" in kwargs:
                raise TypeError("slope is an older name for activation_param: pass only one")
            # The release that has `slope` applies it to leaky ReLU only: its ELU has α = 1.
            activation = args[5] if len(args) > 5 else kwargs.get("activation")
            slope = kwargs.pop("slope")
            kwargs["activation_param"] = 1.0 if activation == "elu" else slope
        init(self, *args, **kwargs)

    return cast(Init, translate)


# Not a BatchNorm: convert_sync_batchnorm would replace it and drop its activation.
class ABN(NormBase):
    """Batch norm, an optional residual add and an activation, on stock operators.

    The input is N × C or N × C × anything. The parameters, buffers and state-dict keys are
    BatchNorm's. `activation` is relu, leaky_relu, elu or identity, and `activation_param` is the
    leaky slope or ELU's α. This class never changes its input, whatever `inplace` says.

    mapillary/inplace_abn's older forms work: "none", `slope=`, `devices`, the activation fifth.
    """

    @_older_arguments
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        *,
        inplace: bool = False,
    ) -> None:
        check_activation(activation_name(activation), activation_param)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.activation = activation
        self.activation_param = activation_param
        self.inplace = inplace

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        is_fused = isinstance(self, InPlaceABN) and type(x) is Tensor
        if not is_fused or torch.compiler.is_compiling() or current_recorder() is None:
            return self._checked(x, residual)
        with no_function_modes():  # or the recorder would see every look at a shape or a dtype
            return self._checked(x, residual)

    def _checked(self, x: Tensor, residual: Tensor | None) -> Tensor:
        norm, group = self._norm(), self._group()
        check_input(x, self.num_features, norm, group)
        return self._compute(x, residual, norm, group)

    def _compute(
        self, x: Tensor, residual: Tensor | None, norm: Norm, group: Group | None
    ) -> Tensor:
        name, param = self.activation, self.activation_param
        return standard_activated_norm(x, residual, norm, name, param, group)

    def _group(self) -> Group | None:
        return None

    def _norm(self) -> Norm:
        # Module.__getattr__ is slow enough to show on small tensors. A parametrization or a
        # sharding wrapper moves a parameter out of its dict.
        parameters, buffers = parameters_and_buffers(self)
        weight = parameters["weight"] if "weight" in parameters else self.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        mean, variance, batches = buffers["running_mean"], buffers["running_var"], None
        if self.training and self.track_running_stats and mean is not None:
            batches = buffers["num_batches_tracked"]
        elif self.training:
            mean = variance = None
        from_batch = self.training or mean is None
        momentum = self.momentum if batches is not None else self.momentum or 0.0
        return Norm(weight, bias, mean, variance, batches, momentum, self.eps, from_batch)

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, activation={self.activation}"  # type: ignore[no-untyped-call]
        if self.activation in ("leaky_relu", "elu"):
            text += f"({self.activation_param})"
        return text

    def __setattr__(self, name: str, value: Any) -> None:
        # Residual blocks written for mapillary/inplace_abn set the activation of a finished layer.
        value = activation_name(value) if name == "activation" else value
        super().__setattr__(name, value)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if shows_stand_in(self, "update_bn"):
            yield f"{prefix}.{STAND_IN}", StandIn(self)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_children()
        if not isinstance(self, _AcrossRanks) and shows_stand_in(self, "convert_sync_batchnorm"):
            yield STAND_IN, StandIn(self)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name == STAND_IN and isinstance(module, nn.SyncBatchNorm):
            _synchronise(self, module.process_group)
        else:
            super().add_module(name, module)


class InPlaceABN(ABN):
    """ABN's function and gradients, in fused kernels that keep less for backward.

    With leaky ReLU, ELU or identity and no residual, it keeps only its output, if that gives the
    input back precisely enough. Asking a GPU whether it does takes a wait, so there this needs
    `inplace=True`. In every other case it keeps its input, and with a residual and an activation
    its output too.

    It leaves x untouched. `inplace=True` writes the output over x. Then nothing else may use x, as
    with nn.ReLU(inplace=True). `exact_zeros` has no effect: ReLU always writes true zeros.
    """

    def _compute(
        self, x: Tensor, residual: Tensor | None, norm: Norm, group: Group | None
    ) -> Tensor:
        name, param = self.activation, self.activation_param
        return activated_norm(x, residual, norm, name, param, self.inplace, group)


class _AcrossRanks(ABN):
    @_older_arguments
    def __init__(self, *args: Any, group: Group | None = None, **kwargs: Any) -> None:
        """Takes ABN's arguments, and then the group."""
        if len(args) == 8 and group is None:
            group, args = args[7], args[:7]
        super().__init__(*args, **kwargs)
        self.group = group

    def set_group(self, group: Group | None) -> None:
        """Sets the ranks of later forward passes and their backward passes. None means all."""
        self.group = group

    def _group(self) -> Group | None:
        return group_to_join(self.group) if self.training else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_sharing_group(self, self.group, memo)


class ABNSync(_AcrossRanks):
    """ABN whose statistics cover the batches of every rank in `group` (by default, all)."""


class InPlaceABNSync(_AcrossRanks, InPlaceABN):
    """InPlaceABN whose statistics cover the batches of every rank in `group` (by default, all).

    Batches may differ in size, or be empty. Without a process group it is InPlaceABN.
    """


def _synchronise(layer: ABN, group: Group | None) -> None:
    """Makes a layer synchronised in place, so that its parameters, hooks and references stay."""
    kind = InPlaceABNSync if isinstance(layer, InPlaceABN) else ABNSync
    if type(layer) in (ABN, InPlaceABN):
        layer.__class__ = kind
        vars(layer)["group"] = group
    else:
        warnings.warn(
            f"convert_sync_batchnorm leaves {type(layer).__name__} unsynchronised, because it "
            f"cannot replace a subclass: derive it from leanseg.ops.{kind.__name__}",
            stacklevel=3,
        )
