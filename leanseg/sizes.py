"""Reads and writes amounts of memory, such as 11GiB."""

import re

from leanseg.errors import UserError

MIB, GIB = 2**20, 2**30
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(ib|b|i|)|b)", re.IGNORECASE)


def parse_size(text: str, key: str = "memory.budget") -> int:
    """Converts a size to bytes. GB is 10⁹; GiB, Gi and G are 2³⁰. A bare 11 is refused."""
    size = 0
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, rest = match.groups("")
        base = 1000 if rest.lower() == "b" else 1024
        size = int(float(number) * base ** _POWERS.get(prefix.lower(), 0))
    elif text.isdecimal() and int(text) >= MIB:  # so large that it can only mean bytes
        size = int(text)
    if size <= 0:
        raise UserError(
            f"{key}={text} is not a size: give a number and a unit, such as {key}=11GiB or 800MiB."
        )
    return size


def format_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"
