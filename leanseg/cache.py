"""Finds the cache, which holds built kernels, checks, indices and decoded images."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Returns a subfolder of the cache. It may not exist, and may not be writable."""
    if chosen := os.environ.get("LEANSEG_CACHE"):
        return Path(chosen, name)
    try:
        from platformdirs import user_cache_path
    except ImportError:  # ops/ keeps its kernels here, and must work with torch alone
        return Path(os.path.expanduser("~/.cache/leanseg"), name)
    return user_cache_path("leanseg", appauthor=False) / name
