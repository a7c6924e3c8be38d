"""Measures what the tests of a reading need to know about one pair."""

from typing import Any

from leanseg.data.source import Absent, Image, Mask


def traits_of(image: Image, mask: Mask, absent: Absent) -> dict[str, Any]:
    """Facts that survive JSON. A large pair is given with only every nth row and column."""
    return {}
