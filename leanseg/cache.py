"""Where leanseg keeps what it can make again: built kernels, checks, indices, decoded images."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A subfolder of the cache. It may not exist, and may not be writable."""
    if chosen := os.environ.get("LEANSEG_CACHE"):
        return Path(chosen, name)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "leanseg", name)
