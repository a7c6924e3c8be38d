"""Puts counts, lists and users' names into messages."""

import unicodedata
from collections.abc import Iterable


def some(items: Iterable[object], most: int = 6) -> str:
    """Lists the first few items for a message: "1, 2, 3 and 40 more"."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if words[most:] else "")


def counted(count: int, noun: str) -> str:
    """Writes a number with its noun: "1 class", "1,200 images"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot control the terminal or add a line."""
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in hidden or letter in "\u202a\u202b\u202d\u202e"
        else letter
        for letter in text
    )
