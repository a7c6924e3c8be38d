"""Statistics over all ranks for any BatchNorm, on any device, leaving its own code as it is.

nn.SyncBatchNorm needs a GPU, and replaces a subclass without its forward.
"""

from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanseg.ops.abn.exchange import Group, group_to_join
from leanseg.ops.abn.standard import standard_batch_norm
from leanseg.ops.conversion.pending import norm_arguments
from leanseg.ops.conversion.rebuilt import plain
from leanseg.ops.modules import ABN
from leanseg.ops.runtime.torch_private import BatchNorm


class Synchronised(nn.Module):
    """Comes first among the bases of a norm, before the norm's own class."""

    process_group: Group | None = None

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        group = group_to_join(self.process_group) if self.training else None
        input = plain(input)
        if group is None or type(input) is not Tensor:  # a converted norm's layer synchronises
            return super().forward(input, *args, **kwargs)
        with _AcrossRanks(group):
            return super().forward(input, *args, **kwargs)


class _AcrossRanks(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            norm = norm_arguments(False, *args, **(kwargs or {}))
            if norm.batch_statistics:
                return standard_batch_norm(args[0], norm, self.group)
        return func(*args, **(kwargs or {}))


@cache
def _synchronised_class(original: Any) -> Any:
    return type(f"Synchronised{original.__name__}", (Synchronised, original), {})


def synchronise_norms(model: nn.Module) -> None:
    """In place. Call it before `convert`."""
    for module in model.modules():
        if isinstance(module, Synchronised | nn.SyncBatchNorm):
            continue
        if isinstance(module, BatchNorm):
            kind: Any = type(module)
            module.__class__ = _synchronised_class(kind)
        elif isinstance(module, ABN):
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
