"""Runs one job over many files in threads, and caches the answers between runs."""

import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import tqdm

from leanseg.cache import cache_folder
from leanseg.data.io.cache_files import digest, locked, write_whole
from leanseg.errors import UserError

VERSION = 9  # raise it when a reader changes, or the fields of a cached answer do
MAX_THREADS = 8  # each holds a decoded pair; the decoders release the interpreter lock

Answer = dict[str, Any]  # the usual form of a job's answer; any that can be pickled will do
T = TypeVar("T")


def sweep(
    title: str,
    scope: str,
    keys: Sequence[str],
    job: Callable[[int], T],
    fresh: bool = False,
    threads: bool = True,
) -> list[T | UserError]:
    """Returns `job(i)`, or its UserError, for each i. It is cached while `keys[i]` stays the same.

    Failures are tried again, since their cause may lie outside the file. `scope` names the data
    set, and `fresh` ignores the cache.
    """
    digests = [digest([key]) for key in keys]
    known: dict[str, T] = {}
    failures: dict[int, UserError] = {}

    def attempt(index: int) -> None:
        try:
            known[digests[index]] = job(index)
        except UserError as error:
            failures[index] = UserError(str(error))  # without the traceback, which holds the pixels

    file = cache_folder("checks") / f"{digest([str(VERSION), title, scope])}.pickle"
    with locked(file):
        with suppress(Exception):  # a damaged pickle can raise anything
            cached = {} if fresh else pickle.loads(file.read_bytes())
            known |= {key: cached[key] for key in digests if key in cached}
        unread, reused = [i for i, key in enumerate(digests) if key not in known], len(known)
        pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
        try:
            done = pool.map(attempt, unread) if threads else map(attempt, unread)
            list(tqdm(done, title, len(unread), unit="file", delay=1, leave=False, disable=None))
        finally:  # an interrupted sweep keeps what it has read
            pool.shutdown(cancel_futures=True)
            if len(known) > reused or fresh:
                write_whole(file, lambda stream: pickle.dump(known, stream))
    return [failures[i] if i in failures else known[key] for i, key in enumerate(digests)]
