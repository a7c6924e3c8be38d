"""Process groups for steps in which only some of the ranks have data."""

from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from leanseg.ops.abn.exchange import Group
from leanseg.ops.runtime.torch_private import NormBase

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
