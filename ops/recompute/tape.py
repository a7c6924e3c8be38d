"""Let go of tensors that autograd has saved, and rebuild them when backward asks.

The graph is the ordinary one: only storage is dropped. A recipe runs without autograd and gives
the same values again, so no layer is called twice, and DDP sees one forward and one backward.

A tensor's slot lives while a saved variable or another slot's recipe refers to it. Reference
counting therefore frees each rebuilt tensor right after its last reader in backward.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from leanseg.ops.runtime.ownership import trusted_hooks
from leanseg.ops.runtime.torch_private import CAN_SAVE, in_func_transform, version_of

Recipe = Callable[..., Tensor]
ALWAYS, NEVER = math.inf, -math.inf  # as `hold_from`: not dropped at all; only while being read


def autocast_dtype(device_type: str) -> torch.dtype | None:
    device_type = "cpu" if device_type == "meta" else device_type  # as in estimates from shapes
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


class _Slot:
    """Either a tensor, or a recipe for it."""

    def __init__(self, tensor: Tensor) -> None:
        self.serial = 0  # a recipe's inputs have lower ones
        self.hold_from = ALWAYS
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        self.value: Tensor | None = tensor.detach()  # shares the version counter
        self.version = version_of(tensor)
        self.recipe: Recipe | None = None
        self.inputs: tuple[_Slot, ...] = ()

    def read(self) -> Tensor:
        assert self.value is not None
        if version_of(self.value) != self.version:  # hooks switch off autograd's own check
            raise RuntimeError(
                f"a tensor of shape {tuple(self.value.shape)} that backward needs has been "
                "modified by an in-place operation: change a copy, or change it after backward"
            )
        return self.value


class Tape:
    """The saved tensors of one forward pass.

    The caller numbers the parts of its forward pass by raising `position`. Backward visits them
    in falling order.
    """

    def __init__(self, device: torch.device) -> None:
        self.position = 0
        # The meta device has no autocast of its own. Estimates from shapes use the CPU's.
        self._device_type = "cpu" if device.type == "meta" else device.type
        self.autocast_dtype = autocast_dtype(self._device_type)
        self._slots: dict[Hashable, _Slot] = {}
        self._serials = itertools.count(1)

    @contextmanager
    def recording(self) -> Iterator[None]:
        if not CAN_SAVE or in_func_transform():
            raise RuntimeError(
                "a tape cannot record under torch.func, nor with a torch that "
                "leanseg has warned about: run the operators without it"
            )
        try:
            with saved_tensors_hooks(self._pack, self._unpack), trusted_hooks():
                yield
        finally:
            self._slots.clear()

    def release(self, tensor: Tensor, recipe: Recipe, *inputs: Tensor, hold_from: float) -> None:
        """Drop `tensor`, whoever saves it. `recipe(*inputs)` must give it again.

        It may be rebuilt on the way to some other tensor. It then stays if backward has come down
        to position `hold_from`, and is dropped again if not. The recipe must not write to its
        inputs, nor refer to any large tensor but through them.
        """
        if hold_from == ALWAYS:
            return
        slot = self._slot(tensor)
        slot.inputs = tuple(self._slot(source) for source in inputs)
        slot.value, slot.recipe, slot.hold_from = None, recipe, hold_from
        slot.serial = next(self._serials)

    def _slot(self, tensor: Tensor) -> _Slot:
        # The weak reference reserves the storage's identity, but not its memory.
        storage = StorageWeakRef(tensor.untyped_storage())
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = storage, view, version_of(tensor)
        if key not in self._slots:
            self._slots[key] = _Slot(tensor)
        return self._slots[key]

    def _pack(self, tensor: Tensor) -> tuple[_Slot, int]:
        return self._slot(tensor), self.position

    def _unpack(self, packed: tuple[_Slot, int]) -> Tensor:
        slot, position = packed
        if slot.value is None:
            with torch.no_grad(), self._forward_autocast():
                _rebuild(slot, position)
        return slot.read()

    def _forward_autocast(self) -> AbstractContextManager[Any]:
        if not torch.amp.is_autocast_available(self._device_type):
            return nullcontext()
        dtype = self.autocast_dtype
        return torch.autocast(self._device_type, dtype, dtype is not None, cache_enabled=False)


def _missing(target: _Slot) -> list[_Slot]:
    """The target and its dropped ancestors, the latest first."""
    found, waiting = {target}, [target]
    while waiting:
        for source in waiting.pop().inputs:
            if source.value is None and source not in found:
                found.add(source)
                waiting.append(source)
    return sorted(found, key=lambda slot: -slot.serial)


def _rebuild(target: _Slot, position: int) -> None:
    missing = _missing(target)
    readers = Counter(source for slot in missing for source in slot.inputs)
    temporary: dict[_Slot, Tensor] = {}  # rebuilt, but not to be held yet
    while missing:
        slot = missing.pop()
        assert slot.recipe is not None
        temporary[slot] = slot.recipe(
            *(temporary[s] if s in temporary else s.read() for s in slot.inputs)
        )
        readers.subtract(slot.inputs)
        for finished in {source for source in slot.inputs if readers[source] == 0}:
            del readers[finished]
            temporary.pop(finished, None)
            del finished  # this may be the last reference to a held tensor
        if slot is target or position <= slot.hold_from:
            slot.hold(temporary.pop(slot))
