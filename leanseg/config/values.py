"""Checks of single config values. Each refusal is one line with the key and a right choice."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

from leanseg.errors import UserError

CLOSE = 0.75  # of difflib's ratio: one wrong letter in four
# What other trainers call our values and commands, where the spelling is not close.
USUAL_WORDS = {
    "bf16": "bfloat16 bf16-mixed",
    "fp16": "float16 half 16 16-mixed",
    "fp32": "float32 float 32",
    "cuda": "gpu",
    "deeplab_plus": "deeplabv3+ deeplabv3plus",
    "evaluate": "val validate test",
    "predict": "infer inference",
}


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that was probably meant. It is empty if none is close."""
    word = word.lower()

    def likeness(choice: str) -> float:
        choice = choice.lower()
        if word in USUAL_WORDS.get(choice, "").split():
            return 1
        ratio = difflib.SequenceMatcher(None, word, choice).ratio()
        is_slip = sorted(word) == sorted(choice) or (len(word) > 2 and choice.startswith(word))
        return CLOSE + ratio / 4 if is_slip or ratio >= CLOSE else 0

    best = max(choices, key=likeness, default="")
    return best if likeness(best) else ""


def did_you_mean(key: str, value: object, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest choice, or nothing if none is close."""
    meant = nearest(str(value), choices)
    return f" Did you mean {key}={meant}?" if meant else ""


def one_of(key: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    if isinstance(value, int) and all(isinstance(choice, int) for choice in choices):
        guess = f" Did you mean {key}={min(names, key=lambda name: abs(int(name) - value))}?"
    else:
        guess = did_you_mean(key, value, names)
    listed = f" Choices: {', '.join(names)}." if len(names) <= 16 or not guess else ""
    raise UserError(f"{key}={value} is not a choice.{guess}{listed}")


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


def number_or_auto(key: str, value: Any, lowest: float, highest: float = math.inf) -> Any:
    """Checks a number and returns it as a float, also if it came as text. `auto` stays."""
    if value == "auto":
        return value
    try:
        number = float(str(value))
    except ValueError:
        raise UserError(f"{key}={value} makes no sense: use a number, or {key}=auto.") from None
    if highest < math.inf:
        between(key, number, lowest, highest)
    at_least(key, number, lowest)
    return number
