"""The ranks of a torchrun job, and how they agree. A single process is a world of one."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast
from weakref import ref

import torch
import torch.distributed as dist
from tqdm import tqdm

from leanseg.engine.training.route import interface_to_master
from leanseg.errors import Stopped, UserError
from leanseg.signals import StopRequest

T = TypeVar("T")

# A rank that dies closes its sockets, and the others notice at once. These limits are for a
# machine that freezes.
STEP_TIMEOUT = timedelta(minutes=30)
WAIT_TIMEOUT = timedelta(days=30)  # while one rank checks a data set, or the twin trains


@dataclass(frozen=True)
class World:
    """This process's place among the ranks, and its ways to exchange values with the others."""

    rank: int = 0
    size: int = 1
    # Both are gloo groups: agreeing through them never waits for a GPU. The references are weak, so
    # that the groups' threads end with `destroy_process_group`. One that frees a tensor while
    # Python is exiting aborts the process.
    control: Any = None  # for the votes at each step
    patient: Any = None  # for long waits, while one rank works

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def say(self, line: str) -> None:
        """Prints a line once for all ranks, above any progress bar."""
        if self.is_first:
            tqdm.write(line)

    def gather(self, value: T) -> list[T]:
        """Collects every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.patient())
        return values

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.control())
        return bool(votes)

    def on_rank_zero(self, job: Callable[[], T]) -> T:
        """Runs the job on rank 0, and gives every rank its result or its refusal."""
        if self.size == 1:
            return job()
        try:
            outcome: list[Any] = [job() if self.is_first else None]
        except UserError as error:
            outcome = [error]
        # Rank 0 keeps its own object, and not the copy that went through pickle.
        dist.broadcast_object_list(list(outcome) if self.is_first else outcome, 0, self.patient())
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return cast(T, outcome[0])


class RunContext(NamedTuple):
    """Where a run writes, which ranks take part, and whether it has been asked to stop."""

    folder: Path
    world: World
    stop: StopRequest


def spans_machines() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@functools.cache  # ranks can meet only once, and a multirun asks once a job
def join_world(device: torch.device) -> World:
    """Connects to the other ranks that torchrun has started, if there are any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return World()
    if spans_machines():  # every rank takes part, also one whose interface is chosen already
        from torch.distributed.rendezvous import rendezvous  # missing in some builds

        store, rank, size = next(rendezvous("env://", timeout=STEP_TIMEOUT))
        if name := interface_to_master(store, rank, size, os.environ["MASTER_ADDR"]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=STEP_TIMEOUT)
    control = dist.new_group(backend="gloo", timeout=STEP_TIMEOUT)
    patient = dist.new_group(backend="gloo", timeout=WAIT_TIMEOUT)
    atexit.register(dist.destroy_process_group)
    return World(dist.get_rank(), dist.get_world_size(), ref(control), ref(patient))


@contextmanager
def failing_alone() -> Iterator[None]:
    """Lets the process end without waiting for the other ranks, if this block fails.

    NCCL's orderly end needs them all, and they may be in a collective, waiting for this one.
    """
    try:
        yield
    except Stopped:  # all ranks stop together
        raise
    except BaseException:
        if dist.is_available() and dist.is_initialized() and dist.get_backend() == "nccl":
            atexit.unregister(dist.destroy_process_group)
        raise


def is_lost_rank(error: BaseException) -> bool:
    """Whether another rank has died or frozen, which gloo reports as a plain RuntimeError."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error).replace("\\", "/")
