"""Recognises the polygon files of `leanseg predict`, and those that somebody has saved since.

A file ends with the digest of the bytes before it, which no annotation tool writes again in the
same way. It also lists its model's classes, since the shapes alone do not name the one around them.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from leanseg.data.io.text import read_ends

MODEL_CLASSES = "leanseg_classes"
SUFFIXES = (".json", ".geojson")
_ENDING = re.compile(rb', "leanseg": "([0-9a-f]{32})"\}\s*\Z')
_CLASSES = re.compile(rb'"%s"\s*:\s*(\[(?:\s*"(?:[^"\\]|\\.)*"\s*,?)+\])' % MODEL_CLASSES.encode())


def signed_json(document: dict[str, Any]) -> bytes:
    """Formats a document on one line, so that no change of line ends can pass for an edit."""
    content = json.dumps(document, allow_nan=False).encode().removesuffix(b"}")
    return b'%s, "leanseg": "%s"}' % (content, _digest(content))


def stated_digest(path: Path) -> bytes | None:
    """Reads the digest that a polygon file ends with. It is quick enough to ask of every file."""
    found = path.suffix.lower() in SUFFIXES and _ENDING.search(read_ends(path, 0, 64))
    return found[1] if found else None


def is_untouched(path: Path) -> bool:
    """Whether the file holds predicted polygons, and nobody has saved it since."""
    digest = stated_digest(path)
    return bool(digest) and _digest(path.read_bytes().rpartition(b', "leanseg": ')[0]) == digest


def model_classes(paths: Iterable[Path]) -> list[str]:
    """Lists the classes of the models that first drew the shapes in these files, if any did."""
    names: dict[str, None] = {}
    for path in paths:
        if found := _CLASSES.search(read_ends(path, 2**16, 2**16)):
            with suppress(ValueError):
                names |= dict.fromkeys(json.loads(found[1]))
    return list(names)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()
