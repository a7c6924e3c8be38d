"""Runs a leanseg command in this process."""

import contextlib
import io

from leanseg.cli import main


def quietly(*words: str) -> None:
    """Hides the command's output, and exits if it fails."""
    with contextlib.redirect_stdout(io.StringIO()):
        if main(words):
            raise SystemExit(f"leanseg {words[0]} failed.")
