"""Runs one job over many files in parallel, and remembers the answers between runs."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from leanseg.cache import cache_folder
from leanseg.data.io.cache_files import digest, locked, write_whole
from leanseg.errors import UserError

VERSION = 7  # raise it when a reader or an answer's form changes
MAX_THREADS = 8  # each holds a decoded pair; the decoders release the interpreter lock
WORTH_A_THREAD = 0.0015  # seconds for one job; less is spent mostly under that lock

Answer = dict[str, Any]  # must survive JSON unchanged


def sweep(
    title: str,
    scope: str,
    keys: Sequence[str],
    job: Callable[[int], Answer],
    fresh: bool = False,
    threads: bool = True,
) -> list[Answer | UserError]:
    """`job(i)` or its UserError, for every i. An answer is reused while `keys[i]` stays the same.

    Failures are tried again, since their cause may lie outside the file. `scope` names the data
    set, and `fresh` ignores earlier answers.
    """
    digests = [digest([key]) for key in keys]
    failures: dict[int, UserError] = {}

    def attempt(index: int) -> Answer | UserError:
        try:
            return job(index)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the pixels

    file = cache_folder("checks") / f"{digest([str(VERSION), title, scope])}.json"
    with locked(file):
        earlier = {} if fresh else _load(file)
        known = {key: earlier[key] for key in digests if key in earlier}
        unread = [index for index, key in enumerate(digests) if key not in known]
        reused = len(known)
        pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
        try:
            answers = _mapped(attempt, unread, pool) if threads else map(attempt, unread)
            bar = tqdm(answers, title, len(unread), unit="file", delay=1, leave=False, disable=None)
            for answer, index in zip(bar, unread, strict=True):
                if isinstance(answer, UserError):
                    failures[index] = answer
                else:
                    known[digests[index]] = answer
        finally:  # an interrupted sweep keeps what it has read
            pool.shutdown(cancel_futures=True)
            if len(known) > reused or fresh:
                write_whole(file, lambda stream: stream.write(json.dumps(known).encode()))
    return [failures[i] if i in failures else known[key] for i, key in enumerate(digests)]


def _mapped(job: Callable[[int], Any], numbers: list[int], pool: Executor) -> Iterator[Any]:
    """Yields each job's result. Quick jobs run in turn: threads would only wait for each other."""
    slow = 0
    for at, number in enumerate(numbers):
        start = time.perf_counter()
        answer = job(number)
        slow = slow + 1 if time.perf_counter() - start > WORTH_A_THREAD else 0
        yield answer
        if slow == 3:
            yield from pool.map(job, numbers[at + 1 :])
            return


def _load(file: Path) -> dict[str, Answer]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
