"""Sizes the buffer of kept channels on a GPU, without waiting for the device.

A layer's first call counts its channels near risk, which synchronises once. From then on the
kernel writes that count straight into pinned host memory, and the host reads whatever is there:
a step old at most, in practice. The count includes channels that are only approaching risk, and
some slots are spare, so the buffer grows before it is needed.

A risk of 1 is the limit of recovery. From 1 a channel is kept if there is room, and from 1.5 it is
kept first, and has NaN gradients without room. A batch without variance is no overflow: a constant
channel has nothing to recover, and a nearly constant one that finds no room is recovered with the
same absolute error as in any other batch. A captured CUDA graph holds the size fixed.
"""

import ctypes
import math
import threading
import warnings

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.backends.interface import Table
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import KeptBudget
from leanseg.ops.kernels.abn.channels import DEMAND, OVERFLOW_DEMAND
from leanseg.ops.runtime.ownership import hooks_active
from leanseg.ops.runtime.torch_private import in_backward

# With so few values per channel, as after global pooling, the variance and so the risk can jump
# from one batch to the next. Room for every channel costs next to nothing there.
FEW_VALUES = 32
_DECAY = 0.9  # of the remembered demand, each step: the buffer grows at once and shrinks slowly
_DEMAND, _OVERFLOW_DEMAND = DEMAND.value, OVERFLOW_DEMAND.value

_report_lock = threading.Lock()
_report_pages: list[Tensor] = []  # never freed: a kernel may be queued when its layer is deleted
_unused_reports: dict[bool, list[Tensor]] = {True: [], False: []}


def _new_report(pinned: bool) -> Tensor:
    """8 bytes of host memory for a kernel to write to, which no other layer ever gets."""
    with _report_lock:
        if not _unused_reports[pinned]:
            with torch.inference_mode(False):
                page = torch.zeros(256, 2, dtype=torch.int32, device="cpu", pin_memory=pinned)
                _report_pages.append(page)
                _unused_reports[pinned] = list(page)
        return _unused_reports[pinned].pop()


class Capacity:
    """The number of slots of one layer, on one device, with one activation and dtype."""

    backward_calls = 0  # of all layers

    def __init__(self, table: Tensor, activation: Activation, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.channels = table.shape[1]
        self.report = _new_report(pinned=table.is_cuda)
        self._reported = (ctypes.c_int32 * 2).from_address(self.report.data_ptr())  # quick to read
        self.reports = not keeps_all  # whether the current call is to write a report
        self.last_risk = table[Table.RISK].abs()
        if keeps_all:
            self.watch, self.demand = 1.0, self.channels
        else:
            # The longer the reach, the nearer to 0 the γ at risk, and the fewer steps it takes
            # to get there: so watch from further away. 0.79 in bfloat16, 0.07 in float32.
            self.watch = min(math.sqrt(5 / activation.reach), 0.8)
            self.demand = int((self.last_risk >= self.watch).sum())
        self._reported[_DEMAND] = self.demand
        self.slots = self._with_spares(1.0)
        self.sized_at = Capacity.backward_calls

    def _with_spares(self, share: float) -> int:
        spares = 1 + self.channels // 128 + self.demand // 8
        return min(self.demand + math.ceil(share * spares), self.channels)

    def update(self) -> None:
        """Follow the latest report, except where a checkpoint may have to repeat a call.

        A repeated call must save tensors of the first one's shapes. So the size holds in it, and
        between the forward calls that one backward will serve. A reentrant checkpoint has no
        hooks and repeats nothing: its only call with a budget is the one during backward.
        """
        repeated = in_backward() and hooks_active()
        self.reports = not (self.keeps_all or repeated)
        if not self.reports:
            return
        demand, overflow = self._reported[_DEMAND], self._reported[_OVERFLOW_DEMAND]
        overflowed = overflow > self.slots  # ignores a report from before the last growth
        if self.sized_at == Capacity.backward_calls and not overflowed:
            return
        if overflow:
            self._reported[_OVERFLOW_DEMAND] = 0
        before = self.slots
        self.sized_at = Capacity.backward_calls
        if demand == self.demand and not overflow:
            return
        self.demand = max(demand, overflow, int(self.demand * _DECAY))
        if not self._with_spares(0.5) <= self.slots <= self._with_spares(1.5):
            self.slots = self._with_spares(1.0)
        if overflow:
            warnings.warn(
                f"in-place ABN: {overflow} of a layer's {self.channels} channels became hard to "
                f"invert at once, and there was no room to keep them all. That call's gradients "
                f"were NaN in the channels left out: skip its step. The room was {before} "
                f"channels and is now {self.slots}. After changing γ or β by hand, call "
                "layer.budget.reset().",
                RuntimeWarning,
                stacklevel=2,
            )


def capacity_for(
    budget: KeptBudget, table: Tensor, geometry: Geometry, activation: Activation
) -> Capacity:
    if budget.device_state is None:
        budget.device_state = {}
    keeps_all = activation.reach == 0 or geometry.outer * geometry.inner <= FEW_VALUES
    key = (table.device, geometry.channels, activation, keeps_all)
    capacity: Capacity | None = budget.device_state.get(key)
    if capacity is None:
        capacity = budget.device_state[key] = Capacity(table, activation, keeps_all)
    else:
        capacity.update()
    budget.capacity = capacity.slots
    return capacity
