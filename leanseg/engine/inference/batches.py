"""Runs a network in batches on another thread, while the caller reads and writes its files.

Files stay with the caller, since their libraries keep state for each thread or change it for all.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from math import prod
from typing import NamedTuple, TypeVar

from torch import Tensor

from leanseg.data.source import Absent
from leanseg.errors import UserError, is_out_of_memory

MOST_PIECES = 64  # in a batch, since each may keep its file open
Item = TypeVar("Item")
Result = TypeVar("Result")


class Piece(NamedTuple):
    """What goes through the network in one pass: a whole image, or a tile."""

    pixels: Tensor  # height × width × bands
    size: tuple[int, ...]  # of its result
    absent: Absent = None

    @property
    def kind(self) -> object:
        """Pieces of one kind can share a batch."""
        return self.pixels.shape, self.pixels.dtype, self.size


def running_ahead(
    run: Callable[[list[Piece]], Sequence[Result]],
    items: Iterable[tuple[Item, Piece | None]],
    most_pixels: int,
    thread: Executor,
) -> Iterator[tuple[Item, Callable[[], Result] | None]]:
    """Yields each item with a function that waits for its result, while the next batch runs.

    An item without a piece gets None, and nothing is read beyond it before it is done.
    """
    waiting: list[tuple[Item, Callable[[], Result] | None]] = []
    for batch in _batches(items, most_pixels):
        if pieces := [piece for _, piece in batch if piece]:
            future = thread.submit(run, pieces)
            yield from waiting
            result = partial(_result, future, lambda few: thread.submit(run, few), pieces)
            waiting = [(item, partial(result, at)) for at, (item, _) in enumerate(batch)]
        else:
            yield from waiting
            waiting = []
            yield batch.pop()[0], None
    yield from waiting


def _batches(
    items: Iterable[tuple[Item, Piece | None]], most_pixels: int
) -> Iterator[list[tuple[Item, Piece | None]]]:
    batch: list[tuple[Item, Piece | None]] = []
    for item, piece in items:
        if batch and (first := batch[0][1]) and not (piece and piece.kind == first.kind):
            yield batch
            batch = []
        batch.append((item, piece))
        del item  # a large image must be gone before the next is opened
        if (
            not piece
            or len(batch) == MOST_PIECES
            or (len(batch) + 1) * _pixels(piece) > most_pixels
        ):
            yield batch
            batch = []
    if batch:
        yield batch


def _pixels(piece: Piece) -> int:
    """Counts what the network sees. A shrunk image counts for more: it is held at its own size."""
    return max(piece.pixels.shape[0] * piece.pixels.shape[1], prod(piece.size) // 16)


def _result(
    future: Future[Sequence[Result]],
    submit: Callable[[list[Piece]], Future[Sequence[Result]]],
    pieces: list[Piece],
    index: int,
) -> Result:
    error = future.exception()
    # It may be another piece's fault, or the batch's size.
    if pieces[1:] and error and (isinstance(error, UserError) or is_out_of_memory(error)):
        traceback.clear_frames(error.__traceback__)  # they hold the batch's tensors
        return submit([pieces[index]]).result()[0]
    return future.result()[index]
