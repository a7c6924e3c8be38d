"""The exchange between ranks: one collective forward, one backward."""

import copy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from leanseg.ops.abn.backends.torch_backend import merge

Group = Any  # dist.ProcessGroup, which some builds of torch do not have
Layer = TypeVar("Layer", bound=nn.Module)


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
    """One part per rank, in rank order, so that every rank merges to the same bits."""
    own = merge(partials)
    gathered = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(gathered.unbind()), own, group)
    return gathered


def total_sums(sums: Tensor, group: Group) -> Tensor:
    """A new tensor: the local sums are dβ and dγ, which stay local for DDP to average."""
    total = torch.clone(sums)
    dist.all_reduce(total, group=group)
    return total
