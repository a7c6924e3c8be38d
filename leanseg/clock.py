"""Counts the seconds since the command began, and reads lengths of time such as 1h30m."""

import re
import time

from leanseg.errors import UserError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_began = time.perf_counter()


def restart() -> None:
    global _began
    _began = time.perf_counter()


def elapsed() -> float:
    return time.perf_counter() - _began


def parse_time(text: str) -> float:
    """Converts train.time to seconds. A bare number is refused, since it could be hours."""
    match = re.fullmatch(" ?".join(rf"(?:(\d*\.?\d+){unit})?" for unit in _UNITS), text.lower())
    parts = zip(match.groups("0") if match else (), _UNITS.values(), strict=False)
    if seconds := sum(float(number) * unit for number, unit in parts):
        return seconds
    raise UserError(f"train.time={text} is not a length of time, such as 90s, 45m, 8h or 1h30m.")
