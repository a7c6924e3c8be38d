"""Reads the text files that come with data, however people and spreadsheets saved them."""

import json
import unicodedata
from pathlib import Path
from typing import Any

import chardet
import yaml

from leanseg.errors import UserError

MAX_ANNOTATION_BYTES = 2**30  # JSON takes several times its size in memory
MAX_TABLE_BYTES = 2**20


def read_text(path: Path, limit: int = MAX_ANNOTATION_BYTES, encoding: str | None = None) -> str:
    """Reads a text file in any encoding, with "\\n" for line ends and no byte-order mark."""
    text = decode(path, limit, encoding)[0]
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")


def decode(path: Path, limit: int, encoding: str | None) -> tuple[str, str]:
    """Returns a file's text and its encoding. `encoding` applies only if it is not Unicode."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise UserError(
                f"{path}: {size / 2**20:,.0f} MiB is over the limit of {limit // 2**20:,} MiB "
                "for such a file. Split it into several."
            )
        raw = path.read_bytes()
        found = chardet.detect(
            raw.rstrip(b"\x1a"), max_bytes=size + 1, encoding_era=chardet.EncodingEra.MODERN_WEB
        )["encoding"]
        name = found if found and found.lower().startswith("utf") else encoding or found or "utf-8"
        return raw.decode(name), name.lower()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise UserError(
            f"{path}: is not {name} text. Save it as UTF-8, or name its encoding in data.encoding."
        ) from None


def read_ends(path: Path, head: int, tail: int = 0) -> bytes:
    """Reads a file's first and last bytes, to search for ASCII words. Empty if unreadable."""
    try:
        with path.open("rb") as file:
            start = file.read(head)
            file.seek(max(len(start), path.stat().st_size - tail))
            ends = (start + file.read(tail)).replace(b"\0", b"")  # the zeros of UTF-16
            return ends.replace(b"\r", b"\n")
    except OSError:
        return b""


def read_json(path: Path, limit: int = MAX_ANNOTATION_BYTES, encoding: str | None = None) -> Any:
    try:
        return json.loads(read_text(path, limit, encoding))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: is cut off or not valid JSON ({error}). Export it again."
        ) from None


def read_yaml(path: Path, encoding: str | None = None) -> Any:
    """Reads YAML with every scalar as text, so that a class called `no` keeps its name."""
    try:
        text = read_text(path, MAX_TABLE_BYTES, encoding).replace("\xa0", " ").expandtabs(2)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path}: is not valid YAML ({reason}). Correct that line.") from None


def fold(name: str) -> str:
    """Normalises a name for comparing: case, spacing and the form of accents do not count."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
