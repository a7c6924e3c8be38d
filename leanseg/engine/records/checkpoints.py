"""Saves and reads a run's checkpoints. It keeps the newest two, each whole or absent."""

import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from leanseg.engine.migrations.stored import completed_checkpoint
from leanseg.errors import UserError, is_out_of_memory
from leanseg.files import PARTIAL, atomic_file

FOLDER = "checkpoints"
FORMAT = "leanseg checkpoint"
FORMAT_VERSION = 2  # 1 has no average of the weights, and no count for early stopping


def checkpoint_files(run: Path) -> dict[int, Path]:
    """Lists a run's checkpoints by step, the newest first."""
    paths = (run / FOLDER).glob("step-*.pt")
    found = {int(m[1]): path for path in paths if (m := re.fullmatch(r"step-(\d+)", path.stem))}
    return dict(sorted(found.items(), reverse=True))


def save_checkpoint(run: Path, step: int, content: dict[str, Any]) -> None:
    with atomic_file(run / FOLDER / f"step-{step:08d}.pt") as file:
        torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **content}, file)
    # Files of later steps are damaged ones that a resume has passed over.
    files = checkpoint_files(run)
    keep = [number for number in files if number <= step][:2]
    stale = [path for number, path in files.items() if number not in keep]
    for path in [*stale, *(run / FOLDER).glob(f"*{PARTIAL}")]:
        with suppress(OSError):
            path.unlink()


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Reads a checkpoint, and runs no code in it. None if it is damaged or foreign."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load ignores the checksums, so it would take flipped bits. And for an entry
            # whose attributes have come to say "folder", it returns uninitialised memory.
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.filelist):
                return None
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise UserError(f"Cannot read {path}: make it readable.") from None
    except Exception as error:  # damage takes many forms, in zip, zlib, pickle and torch
        if is_out_of_memory(error):
            raise
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format version {version}. Upgrade leanseg.")
    return completed_checkpoint(content) if version == 1 else content


def newest_checkpoint(run: Path, say: Callable[[str], None]) -> dict[str, Any] | None:
    """Reads the newest checkpoint that is whole. None if the run never saved one."""
    files = checkpoint_files(run)
    for path in files.values():
        if content := read_checkpoint(path):
            return content
        say(f"{path} is damaged. Falling back to the checkpoint before it.")
    if files:
        raise UserError(
            f"Every checkpoint in {run / FOLDER} is damaged. Restore one, or start a new run from "
            f"the best weights with init={run / 'model.safetensors'}."
        )
    return None
