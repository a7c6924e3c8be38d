"""Dataclass fields with limits. A value outside them is refused in one line that gives a fix."""

import difflib
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from leanseg.errors import UserError


@dataclass
class Section:
    """A part of the config. It checks its `choice`, `number` and `count` fields as it is made."""

    prefix = ""  # of its keys on the command line

    def __post_init__(self) -> None:
        for each in fields(self):
            value, check = getattr(self, each.name), each.metadata.get("check")
            if check and not (value is None and each.default is None):
                key = f"{self.prefix}{each.name}".removesuffix(".name")
                setattr(self, each.name, check(key, value))


def choice(default: object, choices: Collection[object]) -> Any:
    return field(default=default, metadata={"check": partial(one_of, choices=choices)})


def number(
    default: object,
    lowest: float,
    highest: float = math.inf,
    *,
    auto: bool = False,
    kind: Callable[[str], float] = float,
) -> Any:
    """Makes a field for a number in a range. With `auto`, it also takes the word auto."""

    def check(key: str, value: object) -> object:
        if auto and value == "auto":
            return value
        with suppress(ValueError):
            found = kind(str(value))  # a value from the environment comes as text
            if lowest <= found <= highest and found != math.inf:
                return found
        wanted = "a whole number" if kind is int else "a number"
        wanted += f" from {lowest} up" if highest == math.inf else f" from {lowest} to {highest}"
        raise no_sense(key, value, f"{wanted}, or {key}=auto" if auto else wanted)

    return field(default=default, metadata={"check": check})


count = partial(number, kind=int)


def no_sense(key: str, value: object, wanted: str) -> UserError:
    return UserError(f"{key}={value} makes no sense: use {wanted}.")


def one_of(key: str, value: Any, choices: Collection[object]) -> Any:
    """Returns the value if it is one of the choices, and otherwise suggests the closest."""
    if value in choices:
        return value
    names = list(map(str, choices))
    guess = did_you_mean(key, value, names)
    listed = f" Choices: {', '.join(names)}." if len(names) <= 16 or not guess else ""
    raise UserError(f"{key}={value} is not a choice.{guess}{listed}")


def did_you_mean(key: str, value: object, choices: Collection[str]) -> str:
    meant = nearest(str(value), choices)
    return f" Did you mean {key}={meant}?" if meant else ""


def nearest(word: str, choices: Collection[str]) -> str:
    """Finds a choice that differs by at most one letter in four, or returns an empty string."""
    return "".join(difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.75))
