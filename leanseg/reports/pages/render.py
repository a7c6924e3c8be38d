"""Fills a template and writes the page."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from leanseg.data.io.text import printable
from leanseg.files import atomic_file, write_text
from leanseg.outputs import Outputs
from leanseg.version import __version__

Content = dict[str, Any]  # a template's variables


def write_page(
    path: Path, template: str, content: Callable[[], Content], outputs: Outputs | None = None
) -> Path | None:
    """Writes the page, or warns and gives None: no fault here may cost the results in other files.

    With `outputs`, the caller has claimed the name and removed the earlier page.
    """
    try:
        text = _environment().get_template(template).render(content(), version=__version__)
        if not (path.is_file() and path.read_bytes() == text.encode()):
            write_text(path, text, outputs.file if outputs else atomic_file)
    except Exception as error:
        if not outputs:
            with suppress(OSError):
                path.unlink()  # an earlier page must not pass for this one
        cause = f"{type(error).__name__}: {error}"
        print(printable(f"warning: {path} was not written ({cause})."), file=sys.stderr)
        return None
    return path


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("leanseg.reports.pages"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _visible(value: object) -> object:
    """A name may hold control characters, or half a character, which UTF-8 cannot store."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value)
    return value
