"""How a converted norm takes over the add and activation after it, leaving their code as it is.

The norm returns a `Pending` tensor, which holds its input and no values. When the expected
activation is applied to that, the fused layer runs. Any other use computes plain BatchNorm, so a
path that conversion never saw still gets the right answer.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.activation import residue_floor
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.exchange import Group
from leanseg.ops.abn.standard import standard_batch_norm
from leanseg.ops.conversion import operators
from leanseg.ops.conversion.rebuilt import (
    Rebuilt,
    as_a_source,
    call_saving_sources,
    convolution_of,
    with_true_zeros,
)
from leanseg.ops.conversion.report import Pattern
from leanseg.ops.modules import InPlaceABN
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.torch_private import pytree, tensor_without_storage, version_of

_CHANGED = (
    "The model has changed since leanseg.ops.convert saw it (was checkpointing switched on?), or "
    "took a path that it could not see. Call convert(model, *arguments) again, or revert(model)."
)


@dataclass
class Work:
    """What a Pending tensor stands for: x, then norm(x), then norm(x) + residual."""

    layer: InPlaceABN
    pattern: Pattern
    group: Group | None
    x: Tensor | None  # None once the layer or another Work has taken it
    norm: Norm | None = None
    residual: Tensor | None = None
    result: Tensor | None = None
    versions: tuple[int, ...] = ()
    exact: bool = False  # a ReLU's readers must get true zeros
    absorbs: bool = False  # x may hold what is left of another norm's tiny negatives
    spare: Tensor | None = None  # x once more, for a reader on a branch that was not seen
    is_source: bool = False  # later tensors can be rebuilt from the output

    def advance(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The call's result if it is the pattern's next step, with this as its first argument."""
        if self.x is None or not torch.is_grad_enabled():
            return None
        if self.norm is None:
            if func is not F.batch_norm:
                return None
            norm = norm_arguments(self.absorbs, *args, **kwargs)
            return replace(self, norm=norm)._fuse_or_wait()
        name, in_place = operators.identify(operators.FUSABLE.get(func, ""), args, kwargs)
        if self.pattern.residual and self.residual is None:
            if not operators.is_plain_sum(name, args, kwargs):
                return None
            return self._add(args[0], settled(args[1]), in_place)
        if name == self.pattern.then and in_place:
            options = {key: value for key, value in kwargs.items() if key != "inplace"}
            rest = [arg for arg in args[1:] if arg is not True]
            activated: Tensor = getattr(F, name)(self._output(), *rest, **options)
            self.result = activated
            return activated
        if operators.invertible_activation(name, args, kwargs) != self.pattern[:2]:
            return None
        y = self._output()
        self.result = y if in_place else None
        return y

    def settle(self) -> Tensor:
        """The value, computed without fusion by stock operators."""
        if self.result is None:
            if self.x is None and self.spare is not None and self.norm is not None:
                self.x = self.spare
                if self.norm.batch_statistics:  # the first reader updates the running statistics
                    self.norm = self.norm._replace(
                        running_mean=None, running_var=None, batches=None
                    )
            if self.x is None:
                raise RuntimeError(f"a converted norm's output was read twice. {_CHANGED}")
            if not torch.is_grad_enabled():  # inside a custom Function, the gradient would be lost
                raise RuntimeError(f"a converted norm's output was read without grad. {_CHANGED}")
            x = without_residue(self.x) if self.absorbs else self.x
            if self.norm is None:
                return x
            self._check_versions()
            z = standard_batch_norm(x, self.norm, self.group)
            self.result = z if self.residual is None else z + self.residual
            self.x = None
        return self.result

    def _add(self, pending: Tensor, other: Any, in_place: bool) -> Tensor | None:
        assert self.x is not None
        if type(other) not in (Tensor, Rebuilt):
            return None
        if other.shape != self.x.shape or other.dtype != self.x.dtype:
            return None  # the layer would have to keep a converted copy
        self._check_versions()
        total = self if in_place else replace(self)
        total.residual = other
        if total is not self:
            self.x = None
        return total._fuse_or_wait(pending if in_place else None)

    def _fuse_or_wait(self, pending: Tensor | None = None) -> Tensor:
        """Run the layer if the pattern is complete, and otherwise wait for its next step."""
        self.versions = self._versions()
        waits_for_sum = self.pattern.residual and self.residual is None
        if waits_for_sum or self.pattern.then or self.pattern.activation != "identity":
            return Pending.of(self) if pending is None else pending
        self.result = self._output()
        return self.result

    def _output(self) -> Tensor:
        assert self.norm is not None
        y = self._fuse()
        if self.exact and self.norm.batch_statistics and y.requires_grad:  # or it has true zeros
            return with_true_zeros(y)
        return as_a_source(y) if self.is_source else y

    def _fuse(self) -> Tensor:
        self._check_versions()
        x, self.x = self.x, None
        assert x is not None and self.norm is not None
        source = None
        if not torch.compiler.is_compiling():
            source = convolution_of(x)
            # The layer notices when autograd or a view still holds x, but not a Python variable.
            # In that case it gets a view of x, because it never overwrites a view.
            one_reference = object()
            if sys.getrefcount(x) > sys.getrefcount(one_reference) or x.grad_fn is None:
                x = x.view_as(x)
        compute = partial(
            self.layer._compute, x, norm=self.norm, group=self.group, repeats=None, source=source
        )
        return cast(Tensor, call_saving_sources(compute, self.residual))

    def _versions(self) -> tuple[int, ...]:
        if torch.compiler.is_compiling():
            return ()
        return tuple(version_of(tensor) for tensor in (self.x, self.residual) if tensor is not None)

    def _check_versions(self) -> None:
        now = self._versions()
        if now and self.versions and now != self.versions:
            raise RuntimeError(f"a converted norm's input was changed in place. {_CHANGED}")


class Pending(Tensor):
    work: Work
    reads_rebuilt = True  # a Rebuilt tensor leaves their sum to this class

    @staticmethod
    def of(work: Work) -> "Pending":
        x = work.x
        assert x is not None
        pending: Pending
        if torch.compiler.is_compiling():
            # Dead code, unless the compiler bypasses __torch_function__. Then NaN shows it.
            pending = torch.full_like(x, torch.nan).as_subclass(Pending)
        else:
            pending = tensor_without_storage(_NoStorage, x.shape, dtype=x.dtype, device=x.device)
        pending.work = work
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in operators.METADATA:
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        ordered = tuple(args)
        is_sum = operators.FUSABLE.get(func) in ("add", "__add__")
        if is_sum and len(args) == 2 and not isinstance(args[0], Pending):
            ordered = args[1], args[0]
        if ordered and isinstance(ordered[0], Pending):
            result = ordered[0].work.advance(func, ordered, kwargs)
            if result is not None:
                return result
        return call_saving_sources(func, *settled(args), **settled(kwargs))


class _NoStorage(Pending):
    """Code that bypasses __torch_function__ fails on this, and so cannot read garbage."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"a converted norm's output went to compiled code ({func}). {_CHANGED}")


def settled(thing: Any) -> Any:
    """`thing`, with an ordinary tensor in place of each Pending one."""
    if isinstance(thing, Tensor):
        return thing.work.settle() if isinstance(thing, Pending) else thing
    if not torch_private.CAN_CONVERT:  # an unpickled model still has its hooks
        return thing
    if not any(isinstance(leaf, Pending) for leaf in pytree.tree_leaves(thing)):
        return thing
    return pytree.tree_map(settled, thing)


def without_residue(x: Tensor) -> Tensor:
    """For a stock norm, what the layer does itself: a channel of nothing but residue is zeros."""
    values = x.detach()
    squares = values.square().mean((0, *range(2, x.dim())), keepdim=True)
    return x - values * (squares < residue_floor(x.dtype) ** 2)


def norm_arguments(
    absorbs: bool,
    /,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Norm:
    """Takes F.batch_norm's arguments. The batch is counted already, so the counter is a dummy."""
    counter = None
    if training and running_mean is not None:
        counter = running_mean.new_zeros((), dtype=torch.int64)
    return Norm(weight, bias, running_mean, running_var, counter, momentum, eps, training, absorbs)
