"""Runs one job over many files in parallel, and remembers the answers between runs."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from leanseg.cache import cache_folder
from leanseg.errors import UserError

VERSION = 1  # raise it when a reader or an answer's form changes
MAX_THREADS = 8  # each holds a decoded pair; the decoders release the interpreter lock

Answer = dict[str, Any]  # must survive JSON unchanged


def sweep(
    title: str, scope: str, keys: Sequence[str], job: Callable[[int], Answer], fresh: bool = False
) -> list[Answer | UserError]:
    """`job(i)` or its UserError, for every i. An answer is reused while `keys[i]` stays the same.

    Failures are tried again, since their cause may lie outside the file. `scope` names the data
    set, and `fresh` ignores earlier answers.
    """
    digests = [_digest(key) for key in keys]
    failures: dict[int, UserError] = {}

    def attempt(index: int) -> Answer | UserError:
        try:
            return job(index)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the pixels

    file = cache_folder("checks") / f"{_digest(f'{VERSION} {title} {scope}')}.json"
    with _alone(file):
        earlier = {} if fresh else _load(file)
        known = {digest: earlier[digest] for digest in digests if digest in earlier}
        todo = [index for index, digest in enumerate(digests) if digest not in known]
        reused = len(known)
        pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
        try:
            answers = pool.map(attempt, todo)
            bar = tqdm(answers, title, len(todo), unit="file", delay=1, mininterval=1)
            for answer, index in zip(bar, todo, strict=True):
                if isinstance(answer, UserError):
                    failures[index] = answer
                else:
                    known[digests[index]] = answer
        finally:  # an interrupted sweep keeps what it has read
            pool.shutdown(cancel_futures=True)
            if len(known) > reused or fresh:
                _save(file, known)
    return [failures[i] if i in failures else known[digest] for i, digest in enumerate(digests)]


def stamp(path: Path) -> str:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return f"{path} missing"
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()


@contextmanager
def _alone(file: Path) -> Iterator[None]:
    """Lets one rank do the reading while the others wait for its answers."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a read-only cache, or no locks
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        yield


def _load(file: Path) -> dict[str, Answer]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _save(file: Path, answers: dict[str, Answer]) -> None:
    with suppress(OSError):
        partial = file.with_suffix(f".{os.getpid()}.part")
        partial.write_text(json.dumps(answers), "ascii")
        partial.replace(file)
