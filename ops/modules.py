"""The layers: act(bn(x) + residual), on stock operators or in place, alone or across ranks."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from leanseg.ops.abn.activation import PRECISIONS, activate_, check_activation
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.compiled import compiled_abn
from leanseg.ops.abn.exchange import Group, copy_sharing_group, group_to_join
from leanseg.ops.abn.function import in_place_abn, is_recording
from leanseg.ops.abn.layout import matched
from leanseg.ops.abn.passes import Repeat
from leanseg.ops.abn.standard import standard_batch_norm
from leanseg.ops.arguments import activation_name, older_arguments
from leanseg.ops.kept import KeptBudget
from leanseg.ops.recompute.recipe import Recipe
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.torch_private import (
    BatchNorm,
    FakeTensor,
    NormBase,
    in_export,
    needs_stock_operators,
)
from leanseg.ops.stand_in import STAND_IN, StandIn, shows_stand_in

Repeats = list[Repeat] | None
_in_place_abn_outside_graph = torch_private.outside_graph(in_place_abn)


def is_exporting() -> bool:
    return in_export() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


# Not a BatchNorm: convert_sync_batchnorm would replace it and drop its activation.
class ABN(NormBase):
    """Batch norm, an optional residual add and an activation, on stock operators.

    The input is N × C or N × C × anything. The parameters, buffers and state-dict keys are
    BatchNorm's. `activation` is relu, leaky_relu, elu or identity, and `activation_param` is the
    leaky slope or ELU's α. This class never changes its input, whatever `inplace` says.

    mapillary/inplace_abn's older forms work too: "none", `slope=`, and the activation fifth.
    """

    @older_arguments(synchronised=False)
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

    def forward(self, x: Tensor, residual: Tensor | None = None, repeats: Repeats = None) -> Tensor:
        """A list passed as `repeats` gains a function that recomputes this call's output."""
        norm = self._norm()
        group = self._group()
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            self._check_input(x, norm.batch_statistics and group is None)
        return self._compute(x, residual, norm, group, repeats)

    def _compute(
        self, x: Tensor, residual: Tensor | None, norm: Norm, group: Group | None, repeats: Repeats
    ) -> Tensor:
        if repeats is not None:
            again = norm  # a repeat must not update the running statistics
            if norm.batch_statistics:
                again = norm._replace(running_mean=None, running_var=None, batches=None)
            repeats.append(lambda x, residual: ABN._compute(self, x, residual, again, group, None))
        z = standard_batch_norm(x, norm, group)
        if residual is not None:
            z = z.add_(residual) if residual.dtype == z.dtype else z + residual
        return activate_(z, self.activation, self.activation_param)

    def _group(self) -> Group | None:
        return None

    def _norm(self) -> Norm:
        # Module.__getattr__ is slow enough to show on small tensors. A parametrization or a
        # sharding wrapper moves a parameter out of its dict.
        parameters, buffers = torch_private.parameters_and_buffers(self)
        weight = parameters["weight"] if "weight" in parameters else self.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        mean, variance, batches = buffers["running_mean"], buffers["running_var"], None
        if self.training and self.track_running_stats and mean is not None:
            batches = buffers["num_batches_tracked"]
        elif self.training:
            mean = variance = None
        from_batch = self.training or mean is None
        return Norm(weight, bias, mean, variance, batches, self.momentum, self.eps, from_batch)

    def _check_input(self, x: Tensor, needs_own_variance: bool) -> None:
        if x.dim() < 2 or x.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape (N, {self.num_features}, ...), got {tuple(x.shape)}"
            )
        if x.dtype not in PRECISIONS:
            raise TypeError(f"expected float16, bfloat16, float32 or float64 input, got {x.dtype}")
        if needs_own_variance and x.numel() == self.num_features:
            raise ValueError(
                "Expected more than 1 value per channel when training, got input size "
                f"{tuple(x.shape)}: one value has no variance. Use a batch of 2 or more or a "
                "larger input, or call eval() on this layer to use its running statistics."
            )

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, activation={self.activation}"  # type: ignore[no-untyped-call]
        if self.activation in ("leaky_relu", "elu"):
            text += f"({self.activation_param})"
        return text

    def __setattr__(self, name: str, value: Any) -> None:
        # Residual blocks written for mapillary/inplace_abn set these on a finished layer.
        # On a converted norm, the names are its class's own. So is `slope` on a subclass.
        if name == "activation" and not isinstance(self, BatchNorm):
            value = activation_name(value)
        is_slope = name in ("activation_param", "slope") and isinstance(value, int | float)
        if is_slope and type(self).__module__ == __name__:
            vars(self)["slope"] = value
            if self.activation != "elu":
                vars(self)["activation_param"] = value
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
    """ABN's function and gradients, keeping only the output for backward.

    It leaves x untouched. `inplace=True` writes the output over x, which saves one allocation.
    Then nothing else may use x, as with nn.ReLU(inplace=True).

    While it trains, ReLU outputs tiny negative numbers in place of zeros. `exact_zeros=True`
    writes true zeros for readers such as sqrt, and gives up this layer's saving.
    """

    @older_arguments(synchronised=False)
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
        exact_zeros: bool = False,
    ) -> None:
        self.budget = KeptBudget()
        settings = eps, momentum, affine, track_running_stats, activation, activation_param
        super().__init__(num_features, *settings, inplace=inplace)
        self.exact_zeros = exact_zeros

    def _compute(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm,
        group: Group | None,
        repeats: Repeats,
        source: Recipe | None = None,  # gives x again, which is better than keeping most of it
    ) -> Tensor:
        if needs_stock_operators() or is_exporting() or (group is None and x.numel() == 0):
            return super()._compute(x, residual, norm, group, repeats)
        x, residual = matched(x, residual)
        activation = self.activation, self.activation_param, self.exact_zeros
        eager = not (torch.compiler.is_compiling() or isinstance(x, FakeTensor))
        if eager or group is not None or repeats is not None:  # neither fits in a compiled graph
            run = in_place_abn if eager else _in_place_abn_outside_graph
            inplace = eager and self.inplace
            return run(x, residual, norm, *activation, inplace, self.budget, group, repeats, source)
        if is_recording(x, residual, norm):
            return compiled_abn(x, residual, norm, *activation, self.budget)
        # There is nothing to save, and the compiler can fuse stock operators.
        return super()._compute(x, residual, norm, group, repeats)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.budget.reset()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.budget.reset()


class _AcrossRanks(ABN):
    group: Group | None

    def set_group(self, group: Group | None) -> None:
        """The ranks of later forward passes, and of their backward passes. None stands for all."""
        converted = isinstance(self, nn.SyncBatchNorm)
        setattr(self, "process_group" if converted else "group", group)

    def _group(self) -> Group | None:
        return group_to_join(self.group) if self.training else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_sharing_group(self, self.group, memo)


class ABNSync(_AcrossRanks):
    """ABN whose statistics cover the batches of every rank in `group` (by default, all)."""

    @older_arguments(synchronised=True)
    def __init__(self, *args: Any, group: Group | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class InPlaceABNSync(_AcrossRanks, InPlaceABN):
    """InPlaceABN whose statistics cover the batches of every rank in `group` (by default, all).

    Batches may differ in size, or be empty. Without a process group it is InPlaceABN.
    """

    @older_arguments(synchronised=True)
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        group: Group | None = None,
        *,
        inplace: bool = False,
        exact_zeros: bool = False,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats, activation, activation_param
        super().__init__(num_features, *settings, inplace=inplace, exact_zeros=exact_zeros)
        self.group = group


def _synchronise(layer: ABN, group: Group | None) -> None:
    """In place, so that the parameters, the hooks and every reference to the layer stay."""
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
