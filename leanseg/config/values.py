"""Checks of single config values. Each refusal is one line with the key and a right choice."""

import difflib
import math
from collections.abc import Iterable

from leanseg.errors import UserError


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.0)[0]


def one_of(key: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    if isinstance(value, int) and all(isinstance(choice, int) for choice in choices):
        closest = min(names, key=lambda name: abs(int(name) - value))
    else:
        closest = nearest(str(value), names)
    listed = f" Choices: {', '.join(names)}." if len(names) <= 16 else ""
    raise UserError(f"{key}={value} is not a choice. Did you mean {key}={closest}?{listed}")


def at_least(key: str, value: float, lowest: float) -> None:
    if not (math.isfinite(value) and value >= lowest):
        raise UserError(f"{key}={value} makes no sense: use {key}={lowest} or more.")


def between(key: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise UserError(f"{key}={value} makes no sense: use a value from {lowest} to {highest}.")


def count_or_auto(key: str, value: object, lowest: int = 1) -> None:
    if value != "auto" and (type(value) is not int or value < lowest):
        raise UserError(
            f"{key}={value} makes no sense: use a whole number from {lowest} up, or {key}=auto."
        )
