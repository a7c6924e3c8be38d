"""Finds the cores and shared memory that this process may use. psutil ignores such limits."""

import math
import os
import shutil
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")


def control_groups(root: Path, controller: str) -> list[Path]:
    """Lists the folders of this process's cgroups and of all above them. Each can set a limit.

    SLURM and systemd limit a group deep in the tree, and a container's is the root that it sees.
    Some of the folders may not exist.
    """
    own = {root: "/", root / controller: "/"}  # versions 2 and 1
    with suppress(OSError):
        for line in MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own[root / controller if controllers else root] = path
    return [
        top / group.relative_to("/")
        for top, path in own.items()
        for group in (PurePosixPath(path), *PurePosixPath(path).parents)
    ]


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores_of_rank(gather: Callable[[Any], list[Any]]) -> int:
    """Counts a rank's cores, with shared ones in equal parts. `gather` is the World's."""
    machine, own = socket.gethostname(), allowed_cores()
    here = [cores for name, cores in gather((machine, own)) if name == machine]
    users = Counter(core for cores in here for core in cores)
    share = math.fsum(1 / users[core] for core in own)
    return max(1, int(min(share, _core_quota() / len(here)) + 1e-6))


def _core_quota() -> float:
    quota = math.inf
    for group in control_groups(CGROUP, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such controller, or a quota of "max"
                time, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if time > 0:
                    quota = min(quota, time / period)
    return quota


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def shared_memory_of_rank() -> float:
    """The free bytes for batches on their way from workers. Only Linux sets them a limit."""
    if not SHARED_MEMORY.is_dir():
        return math.inf
    return shutil.disk_usage(SHARED_MEMORY).free / local_ranks()
