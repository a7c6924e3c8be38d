"""Reads the key=value words of a command line, and spells them in Hydra's grammar.

That grammar would make a number of out=2024_01, and refuses accents and brackets. So text is
quoted before Hydra sees it, and a path needs no quoting beyond the shell's.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from leanseg.config.hydra_state import own_hydra
from leanseg.errors import UserError

GROUPS = ("model", "backbone", "bn", "data", "optim", "experiment")
SEARCH_PATH = "hydra.searchpath"
RUN_DIR, SWEEP_DIR = "hydra.run.dir", "hydra.sweep.dir"
# Options, but kept among the overrides as --config-path=DIR: a command that is made from a
# config's overrides then starts from the same files.
CONFIG_PATH, CONFIG_NAME = PRIMARY = "--config-path", "--config-name"
SOURCES = {*PRIMARY, SEARCH_PATH}  # the keys that say where config files are


def split_override(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not key.startswith("~") and not (key and equals and text):
        raise UserError(f"'{override}' is not a setting: write key=value, such as train.steps=100.")
    return key, text


def key_of(override: str) -> str:
    """Returns the key of an override, without Hydra's marks for adding and deleting."""
    return split_override(override)[0].lstrip("+~")


def texts_of(overrides: Iterable[str]) -> dict[str, str]:
    """Maps each key to the last value that it is given, unparsed."""
    return {key_of(word): split_override(word)[1] for word in overrides}


def is_hydras(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


def search_path(overrides: Iterable[str]) -> list[str]:
    """Lists the places that --config-dir and hydra.searchpath add to the search path."""
    found: list[str] = []
    for text in (split_override(word)[1] for word in overrides if key_of(word) == SEARCH_PATH):
        if not isinstance(places := parse_value(SEARCH_PATH, text or "[]", False), list):
            raise UserError(f"{SEARCH_PATH}={text} must be a list. For a folder use --config-dir.")
        found += map(str, places)
    return found


@own_hydra()
def parsed(text: str) -> Override | None:
    """Parses a value with Hydra's grammar, or returns None if that refuses it."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def is_sweep(text: str) -> bool:
    override = parsed(text)
    return override is not None and override.is_sweep_override()


def quoted(text: str) -> str:
    """Quotes text for Hydra only if it must, since a sweep can name its folders after it."""
    override = parsed(text)
    is_plain = override is not None and override.value() == text and text[0] not in "'\""
    return text if is_plain else QuotedString(text, Quote.single).with_quotes()


def for_hydra(key: str, text: str, is_text: bool) -> str:
    """Spells one value so that Hydra reads what the user meant."""
    as_typed = is_text and text != "null" and text[0] not in "'\"" and "${" not in text
    override = None if as_typed else parsed(text)
    if override is None and not as_typed and text[0] in "[{'\"":
        raise UserError(
            f"{key}={text} cannot be read. Write a list as [1,2] with no spaces, and put "
            "text that has unusual characters in quotes."
        )
    if override is None:
        return quoted(os.path.expanduser(text))
    if override.is_sweep_override():
        as_list = "" if "(" in text or key in GROUPS else f"write {key}=[{text}] for a list, or "
        raise UserError(
            f"{key}={text} is several values: {as_list}add --multirun for one run each."
        )
    return text


def parse_value(key: str, text: str, is_text: bool) -> Any:
    override: Any = parsed(for_hydra(key, text, is_text))
    return override.value()


def literal(value: Any) -> Any:
    """Escapes what OmegaConf would take for an interpolation, in a text or in nested values."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted keys and values of nested dicts."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
