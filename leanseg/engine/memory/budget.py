"""Finds how much memory a run's tensors may take, and catches running out of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil
import torch

from leanseg.engine.host import CGROUP, control_groups, local_ranks
from leanseg.errors import is_out_of_memory
from leanseg.sizes import GIB, format_size

# Allowances, not measurements: `fit.reserve` replaces them.
CUDA_CONTEXT = GIB // 2  # the driver's own share of a card, outside PyTorch's allocator
CUDA_SLACK = 0.05  # fragmentation, and cuDNN's workspaces
HOST_SLACK = 0.2  # loader workers and other programs
HOST_HEAP = 512 * 2**20  # freed blocks that malloc holds on to, however small the run

_CGROUP_FILES = (  # version 2, then 1: limit, use, and the cache that can be dropped
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Budget:
    """An amount of memory in bytes, of which `tensors` may take all but a reserve."""

    total: int
    reserve: int  # for all that is not a tensor
    is_free_memory: bool  # and not a size that the user gave

    @property
    def tensors(self) -> int:
        return self.total - self.reserve

    def __str__(self) -> str:
        text = format_size(self.total) + (" of free memory" if self.is_free_memory else "")
        return f"{text}, less a reserve of {format_size(self.reserve)}" if self.reserve else text


def choose_budget(
    device: torch.device, given: int | None, reserve: int | None = None, *, free: int | None = None
) -> Budget:
    """Makes a budget of free memory or a `given` size: a whole card, or a CPU's tensors."""
    total = given or free or free_bytes(device)
    if reserve is None:
        if device.type == "cuda":  # free memory is read with the context in place
            reserve = int(total * CUDA_SLACK) + (CUDA_CONTEXT if given else 0)
        else:
            reserve = 0 if given else min(int(total * HOST_SLACK) + HOST_HEAP, total)
    return Budget(total, reserve, is_free_memory=not given)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    rooms = [min([psutil.virtual_memory().available, *container_room(CGROUP)]) // local_ranks()]
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit` holds for each process
        use = (process := psutil.Process()).memory_info()
        for kind, used in ((psutil.RLIMIT_AS, use.vms), (psutil.RLIMIT_DATA, use.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(max(0, limit - used))
    return min(rooms)


def own_bytes(device: torch.device) -> int:
    """Returns what this process holds of a GPU, which a new run would find free."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def container_room(root: Path) -> list[int]:
    """Lists the bytes left under each limit of a container, a SLURM job or a systemd unit."""
    rooms = []
    for group, (limit, use, cache) in product(control_groups(root, "memory"), _CGROUP_FILES):
        with suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            used = int((group / use).read_text()) - int(counts.get(cache, 0))
            rooms.append(max(0, int((group / limit).read_text()) - used))
    return rooms


@contextmanager
def suppress_out_of_memory() -> Iterator[None]:
    """Ends a block that runs out of memory. Only after it are its traceback's tensors freed."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
