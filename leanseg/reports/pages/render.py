"""Writes an HTML page from a template, with its pictures inside it."""

import base64
import io
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy.typing import NDArray

from leanseg.data.sheets import Swatch
from leanseg.files import atomic_file, write_text
from leanseg.outputs import Outputs
from leanseg.sizes import format_size
from leanseg.version import __version__
from leanseg.wording import printable

Content = dict[str, Any]  # a template's variables


class Strip(NamedTuple):
    """A row of pictures that show one image in several ways."""

    path: str
    remark: str
    panels: list[tuple[str, str]]  # a title, and a data URL
    legend: Sequence[Swatch] = ()

    @property
    def name(self) -> str:
        """The file's name with its folder, since many data sets repeat their file names."""
        return "/".join(PurePath(self.path).parts[-2:])


def data_url(pixels: NDArray[np.uint8], kind: str = "jpeg") -> str:
    encoded = io.BytesIO()
    PIL.Image.fromarray(pixels).save(encoded, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def write_page(
    path: Path, template: str, content: Callable[[], Content], outputs: Outputs | None = None
) -> Path | None:
    """Writes the page, or warns and gives None: no fault here may cost the results in other files.

    With `outputs`, the caller has claimed the name and removed the earlier page.
    """
    try:
        text = _TEMPLATES.get_template(template).render(content())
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


def _visible(value: object) -> object:
    """Escapes control characters in a name, and half characters, which UTF-8 cannot store."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value)
    return value


_TEMPLATES = Environment(
    loader=PackageLoader("leanseg.reports.pages"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(version=__version__, size=format_size)
