"""Arrays kept on disk between runs. A missing, damaged or unwritable entry costs only time."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def digest(parts: Iterable[str]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode(errors="backslashreplace") + b"\0")
    return state.hexdigest()[:32]


def read_array(path: Path) -> NDArray[Any] | None:
    """Mapped and read-only, so that only the parts in use come off the disk."""
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        return None


def write_array(path: Path, array: NDArray[Any]) -> bool:
    """Whether it worked. Other processes see the whole file or none."""
    partial = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave zeros under the final name
        partial.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return True
