"""Reads the text files that come with data, however people and spreadsheets saved them."""

import codecs
import json
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from leanseg.errors import UserError

MAX_ANNOTATION_BYTES = 2**30  # JSON takes several times its size in memory
MAX_TABLE_BYTES = 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path, limit: int = MAX_ANNOTATION_BYTES) -> str:
    """The text, with "\\n" for line ends and no byte-order mark."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise UserError(
                f"{path}: {size / 2**20:,.0f} MiB is over the limit of {limit // 2**20:,} MiB "
                "for such a file. Split it into several."
            )
        text = _decode(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")


def read_ends(path: Path, head: int, tail: int = 0) -> bytes:
    """A file's first and last bytes, to search for ASCII words. Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            start = file.read(head)
            file.seek(max(len(start), path.stat().st_size - tail))
            return (start + file.read(tail)).replace(b"\0", b"")  # the zeros of UTF-16
    except OSError:
        return b""


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the spaces around them."""
    return [line for raw in read_text(path).split("\n") if (line := raw.strip())]


def read_json(path: Path, limit: int = MAX_ANNOTATION_BYTES) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: is cut off or not valid JSON ({error}). Export it again."
        ) from None


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, so that a class called `no` or `007` keeps its name."""
    try:
        text = read_text(path, MAX_TABLE_BYTES).replace("\xa0", " ").expandtabs(2)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path}: is not valid YAML ({reason}). Correct that line.") from None


def _decode(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding, "replace")
    head = raw[:400]
    if head.count(0) > len(head) // 4:  # UTF-16 without a mark
        little = head[1::2].count(0) > head[::2].count(0)
        return raw.decode("utf-16-le" if little else "utf-16-be", "replace")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        pass
    # Short cp1252 text misleads the detector, but it rarely has three non-ASCII bytes in a row.
    western = raw.decode("cp1252", "replace")
    if not any(min(raw[at : at + 3]) > 127 for at in range(min(len(raw), 2**16) - 2)):
        return western
    import charset_normalizer

    best = charset_normalizer.from_bytes(raw).best()
    return western if best is None else str(best)


def fold(name: str) -> str:
    """What names are compared by: case, spacing and the way accents are stored do not count."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot control the terminal or add a line."""
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in hidden or letter in "\u202a\u202b\u202d\u202e"
        else letter
        for letter in text
    )
