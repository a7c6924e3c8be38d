"""Records a sweep's jobs and their results in a folder, since a job may run on any machine."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from leanseg.files import write_json, writing
from leanseg.processes import is_alive


@dataclass
class Outcome:
    number: int
    overrides: list[str]
    folder: str | None  # None where the command chooses it
    status: int | None = None  # the exit status, once there is one
    figures: dict[str, Any] = field(default_factory=dict)


class Ledger:
    """A hidden folder in the sweep's, through which the sweep and its jobs see each other."""

    def __init__(self, sweep: Path, *, on_cluster: bool) -> None:
        # A cluster's jobs go on without the process that submitted them. Any others end with it.
        self.owner = None if on_cluster else os.getpid()
        with writing(sweep):
            sweep.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=".jobs_", dir=sweep)).absolute()
            (self.folder / "open").touch()

    def is_open(self) -> bool:
        return (self.folder / "open").exists() and (not self.owner or is_alive(self.owner))

    def close(self) -> None:
        """Ends the sweep: running jobs save and stop, and no other starts."""
        (self.folder / "open").unlink(missing_ok=True)

    @contextmanager
    def running(self, outcome: Outcome) -> Iterator[None]:
        """Records the job's start and its end."""
        with self._lock(outcome.number):
            write_json(self.folder / f"{outcome.number}.json", asdict(outcome))
            try:
                yield
            finally:
                write_json(self.folder / f"{outcome.number}.json", asdict(outcome))

    def has_begun(self, number: int) -> bool:
        return (self.folder / f"{number}.json").exists()

    def outcomes(self) -> list[Outcome]:
        found = (
            Outcome(**json.loads(path.read_bytes())) for path in self.folder.glob("[0-9]*.json")
        )
        return sorted(found, key=lambda outcome: outcome.number)

    def wait(self) -> None:
        """Waits for the jobs that other processes are running."""
        for outcome in self.outcomes():
            with self._lock(outcome.number):
                pass

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _lock(self, number: int) -> BaseFileLock:
        """Returns the lock that a running job holds. It is re-entrant, and a kill releases it."""
        return FileLock(self.folder / f"{number}.lock", is_singleton=True)
