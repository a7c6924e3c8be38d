"""Loads batches in worker processes. A step's samples follow from its number and nothing else."""

import multiprocessing
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert, get_worker_info

from leanseg.engine.host import allowed_cores
from leanseg.errors import UserError
from leanseg.ops.runtime.torch_private import stop_workers
from leanseg.signals import deaf_children, ignore_ctrl_c

PREFETCH = 2  # items that each worker has ready or in the making


@dataclass(frozen=True)
class Loader:
    """Loads one rank's training batches.

    The ranks take turns at the run's batches, so a step's samples are one consecutive range however
    it is split between ranks and accumulation.
    """

    samples: Dataset[Any]  # item k is the run's k-th (image, mask, source index)
    name: Callable[[int], str]  # gives the name of the sample at a source index
    batch: int
    accumulate: int = 1
    workers: int = 0
    rank: int = 0
    ranks: int = 1

    @property
    def images_per_step(self) -> int:
        return self.batch * self.accumulate * self.ranks

    def batches(self, done: int, steps: int, *, pinned: bool = False) -> Generator[Any]:
        """Yields images, masks and source indices, for the steps after `done` up to `steps`."""
        per_step = self.accumulate * self.ranks
        numbers = range(done * per_step + self.rank, steps * per_step, self.ranks)
        return load_ahead(self._read_batch, numbers, workers=self.workers, pinned=pinned)

    def _read_batch(self, number: int) -> Any:
        first = number * self.batch
        return default_collate([self.samples[k] for k in range(first, first + self.batch)])


@dataclass
class _Reader(Dataset[Any]):
    """Runs `read` in a worker, and passes on a bad file's error as if it were an item."""

    read: Callable[[int], Any]

    def __getitem__(self, number: int) -> Any:
        try:
            items = default_convert(self.read(number))
        except UserError as error:  # raised, it would arrive wrapped in the worker's traceback
            return UserError(f"{error}\nMend the file, or leave it out with data.skip_bad=true.")
        # Left to the queue's own thread, a failure to share would be lost, and the run would hang.
        return [tensor.share_memory_() for tensor in items] if get_worker_info() else items


def load_ahead(
    read: Callable[[int], Any], numbers: Sequence[int], *, workers: int, pinned: bool = False
) -> Generator[Any]:
    """Yields each `read(number)` in order, as tensors. Closing it ends the workers."""
    workers = min(workers, len(allowed_cores()), len(numbers))
    # Python 3.14's default on Linux, a fork server, would import torch again for every validation,
    # and would keep its workers alive after the run is killed.
    method = multiprocessing.get_start_method(allow_none=True)
    method = "fork" if sys.platform == "linux" and method != "spawn" else method
    reader = DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        prefetch_factor=PREFETCH if workers else None,
        pin_memory=pinned,
        worker_init_fn=ignore_ctrl_c,
        multiprocessing_context=method if workers else None,
        generator=torch.Generator(),  # its own, so that dropout's draws stay the same
    )
    others = set(multiprocessing.active_children())
    with deaf_children():
        items: Any = iter(reader)
    started = set(multiprocessing.active_children()) - others
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        if started:
            stop_workers(items)  # now, and not whenever a traceback lets go of it
        for worker in started:  # one that is stuck in a read is deaf to the loader's SIGTERM
            worker.kill()
            worker.join()
