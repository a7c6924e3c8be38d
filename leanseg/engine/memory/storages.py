"""Counts the storages that operators return. On the meta device, that is memory from shapes."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from leanseg.ops.recompute.history import tensors_in
from leanseg.ops.runtime.torch_private import TorchDispatchMode


def distinct_storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    # A storage has one Python object for as long as it lives. Meta storages have no address.
    storages = (tensor.untyped_storage() for tensor in tensors)
    return list({id(storage): storage for storage in storages}.values())


class StorageCounter(TorchDispatchMode):
    """A meter that needs no allocator. It misses what an operator allocates and frees itself."""

    def __init__(self, device: torch.device, held: Iterable[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.used, self.peaks = device, 0, [0]
        self.watchers: dict[int, weakref.ref[UntypedStorage]] = {}
        for storage in distinct_storages(held):
            self._watch(storage)

    def mark(self) -> None:
        self.peaks.append(self.used)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.watchers.clear()

    def _watch(self, storage: UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            self.used -= size
            del self.watchers[key]

        self.watchers[key] = weakref.ref(storage, freed)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
        """Calls an operator, and returns its result and the bytes of its workspace, if known."""
        return operator(*args, **kwargs), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, workspace = self.run(func, args, kwargs)
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if id(storage) in self.watchers or tensor.device.type != self.device.type:
                continue
            inputs = tensors_in([*args, *kwargs.values()])
            if all(storage is not given.untyped_storage() for given in inputs):
                self._watch(storage)
                self.used += storage.nbytes()
        self.peaks[-1] = max(self.peaks[-1], self.used + workspace)
        return result
