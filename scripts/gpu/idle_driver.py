"""A Triton driver for a GPU that is not there: kernels are compiled, and launching does nothing."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget


class IdleDriver:
    """Device n has the n-th target, and its current stream is 100 + n. A CPU tensor's is -1."""

    def __init__(self, targets: list[GPUTarget], current: int = 0) -> None:
        self.targets, self.current = targets, current
        self.binaries: list[tuple[int, bytes]] = []  # device and code; a handle is an index
        self.utils = SimpleNamespace(
            load_binary=self.load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {
                "max_shared_mem": 48 * 1024,
                "multiprocessor_count": 132,  # an H100's
            },
        )

    def get_current_device(self) -> int:
        return self.current

    def set_current_device(self, device: int) -> None:
        self.current = device

    def get_current_stream(self, device: int) -> int:
        return 100 + device

    def get_current_target(self) -> GPUTarget:
        return self.targets[self.current]

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, ...]:
        self.binaries.append((device, binary))
        handle = len(self.binaries) - 1
        return handle, handle, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: None
