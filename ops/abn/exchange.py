"""Process groups, and the exchange between their ranks: one collective forward, one backward."""

import copy
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from leanseg.ops.abn.backends.torch_backend import merge
from leanseg.ops.runtime.torch_private import NormBase

Group = Any  # dist.ProcessGroup, which some builds of torch do not have
Layer = TypeVar("Layer", bound=nn.Module)

# A new group is slow to make and is never freed. They are kept by world, which may be restarted.
_groups: WeakKeyDictionary[Group, dict[tuple[int, ...], Group]] = WeakKeyDictionary()


def active_group(active: bool) -> Group | None:
    """The group of the ranks that pass True. Every rank must make this call.

    It is None if no rank does, or if there are no ranks. A rank that is left out gets torch's
    marker for a non-member, with which a layer uses that rank's batch alone.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    answers = [False] * dist.get_world_size()
    dist.all_gather_object(answers, bool(active))
    ranks = tuple(rank for rank, answer in enumerate(answers) if answer)
    if not ranks:
        return None
    if all(answers):
        return dist.group.WORLD
    known = _groups.setdefault(dist.group.WORLD, {})
    if ranks not in known:
        known[ranks] = dist.new_group(list(ranks))
    return known[ranks]


def set_active_group(module: nn.Module, group: Group | None) -> None:
    """Make every synchronised norm in `module` use `group`. None stands for all ranks."""
    for part in module.modules():
        if (set_group := getattr(part, "set_group", None)) is not None:
            set_group(group)
        elif isinstance(part, NormBase) and hasattr(part, "process_group"):
            # A SyncBatchNorm or a reverted layer would wait for the ranks that were left out.
            vars(part)["process_group"] = group


def group_to_join(group: Group | None) -> Group | None:
    """The group to exchange with, or None when this process is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    return group if dist.get_world_size(group) > 1 else None


def copy_sharing_group(layer: Layer, group: Group | None, memo: dict[int, Any]) -> Layer:
    """A `__deepcopy__` for a layer that holds a process group, which cannot be copied."""
    memo[id(group)] = group
    memo[id(layer)] = copied = type(layer).__new__(type(layer))
    copied.__setstate__(copy.deepcopy(layer.__getstate__(), memo))  # type: ignore[no-untyped-call]
    return copied


def gather_statistics(partials: Tensor, group: Group) -> Tensor:
    """Gathers each rank's statistics in rank order, so that all ranks merge to the same bits."""
    own = merge(partials)
    gathered = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(gathered.unbind()), own, group)
    return gathered


def total_sums(sums: Tensor, group: Group) -> Tensor:
    """Sums over the ranks into a new tensor, since dβ and dγ stay local for DDP to average."""
    total = torch.clone(sums)
    dist.all_reduce(total, group=group)
    return total
