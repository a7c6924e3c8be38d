"""The converted norm: the same module object, whose class gains a lean path.

At worst it keeps what BatchNorm does, and a few more numbers a channel. timm starts the last γ of
each residual block at 0: where over half of such a norm's channels would be kept, backward repeats
the convolution before it instead.
"""

from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from leanseg.ops.abn.exchange import Group, copy_sharing_group, group_to_join
from leanseg.ops.conversion.hooks import Scope, Watch
from leanseg.ops.conversion.pending import Pending, Work, without_residue
from leanseg.ops.conversion.planner import FusionPlan
from leanseg.ops.conversion.rebuilt import Rebuilt
from leanseg.ops.conversion.synchronised import Synchronised
from leanseg.ops.modules import InPlaceABN, InPlaceABNSync, is_exporting
from leanseg.ops.runtime.torch_private import (
    CAN_CONVERT,
    BatchNorm,
    in_backward,
    needs_stock_operators,
    pytree,
)

# With fewer values per channel, the layer's statistics are larger than the input it frees.
MIN_VALUES = 8


class Fusion:
    """All the state that conversion adds to a norm, under one name that no subclass uses."""

    # For a pickle without these: its tiny negatives were allowed by a weaker rule.
    exact, absorbs = "the model was converted by an earlier release", False
    guessed = is_source = False

    def __init__(self, plan: FusionPlan, scope: Scope) -> None:
        self.pattern, self.compiles = plan.pattern, plan.compiles
        self.exact, self.absorbs = plan.exact, plan.absorbs
        self.guessed, self.is_source = plan.guessed, plan.is_source
        self.scope, self.watch = scope, Watch(plan.watched)
        # Holds no tensors: each call passes in the norm's own.
        self.layer = InPlaceABN(0, 0, None, False, False, *plan.pattern[:2], inplace=True)
        self._was_allowed = False

    def is_allowed(self, synchronised: bool) -> bool:
        """Whether this call's readers are the ones that conversion checked."""
        if torch.compiler.is_compiling():
            return self.compiles and self.scope.is_open() and self.watch.is_clear()
        # In backward this is a checkpoint's second run, which must repeat the first.
        if not in_backward():
            self._was_allowed = self.scope.is_open() and self.watch.is_clear()
        if synchronised and not self.watch.is_clear():  # other ranks may have no such hook
            raise RuntimeError(
                "a hook was added next to a converted SyncBatchNorm: add it before calling "
                "convert(model), on every rank. For a global hook, call revert(model) first"
            )
        return self._was_allowed

    def needs_true_zeros(self, dtype: torch.dtype) -> bool:
        """In float16 the negatives are too large for any reader to round them away."""
        if self.pattern.activation != "relu":
            return False
        return bool(self.exact) or dtype == torch.float16 or not self.scope.absorbs


class ConvertedNorm(nn.Module):
    """Comes first among the bases of a converted norm, before the norm's own class."""

    _original: type[BatchNorm]
    _fusion: Fusion

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion, group = self._fusion, self._sync_group()
        allowed = fusion.is_allowed(group is not None)
        if (
            not (CAN_CONVERT and torch.is_grad_enabled())
            or needs_stock_operators()
            or is_exporting()
        ):
            return super().forward(*args, **kwargs)
        if args and isinstance(args[0], Rebuilt) and allowed:
            args = (args[0].plain, *args[1:])
        if not (allowed and args and _can_fuse(args[0], group)):
            if fusion.absorbs and self.training:
                args, kwargs = pytree.tree_map_only(Tensor, without_residue, (args, kwargs))
            return super().forward(*args, **kwargs)
        exact = fusion.needs_true_zeros(args[0].dtype)
        work = Work(
            fusion.layer,
            fusion.pattern,
            group,
            args[0],
            exact=exact,
            absorbs=fusion.absorbs,
            is_source=fusion.is_source,
        )
        work.spare = args[0] if fusion.guessed else None
        # The norm's own forward still runs, so a subclass keeps whatever it does.
        return super().forward(Pending.of(work), *args[1:], **kwargs)

    def _sync_group(self) -> Group | None:
        if self.training and isinstance(self, nn.SyncBatchNorm | Synchronised):
            return group_to_join(self.process_group)
        return None

    def __getattr__(self, name: str) -> Any:
        # InPlaceABN's attributes, unless the norm's class has its own of that name.
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("activation", "activation_param", "budget", "inplace", "exact_zeros"):
                return getattr(self._fusion.layer, name)
            if name == "group" and isinstance(self, nn.SyncBatchNorm):
                return self.process_group
            raise

    def extra_repr(self) -> str:
        own = super().extra_repr().partition(", activation=")[0]
        return f"{own}, fused={self._fusion.pattern}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_sharing_group(self, getattr(self, "process_group", None), memo)


def _can_fuse(x: Any, group: Group | None) -> bool:
    if type(x) is not Tensor or x.dim() < 2 or not x.is_floating_point():
        return False
    return group is not None or x.numel() >= MIN_VALUES * max(x.shape[1], 1)


class _SyncEntry(nn.SyncBatchNorm):
    """Sends a Pending input to F.batch_norm, where the fused layer does the synchronising."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Pending):
            return BatchNorm.forward(self, input)
        return super().forward(input)


@cache
def _converted_class(original: Any) -> type[ConvertedNorm]:
    """Still an `original`, so that code which looks for BatchNorms to freeze finds it."""
    bases: tuple[type, ...] = (original, InPlaceABN)
    if original is nn.SyncBatchNorm:
        bases = (_SyncEntry, InPlaceABNSync)
    elif issubclass(original, nn.SyncBatchNorm):
        bases = (original, _SyncEntry, InPlaceABNSync)
    members = {"_original": original, "__module__": __name__}
    return type(f"InPlace{original.__name__}", (ConvertedNorm, *bases), members)


def _blank(original: Any) -> ConvertedNorm:  # pickles refer to it by this name
    return object.__new__(_converted_class(original))


def convert_norm(norm: nn.Module, fusion: Fusion) -> None:
    original: Any = type(norm)
    norm.__class__ = _converted_class(original)
    norm.__dict__["_fusion"] = fusion


def restore_norm(norm: ConvertedNorm) -> None:
    del norm.__dict__["_fusion"]
    norm.__class__ = norm._original  # type: ignore[assignment]
