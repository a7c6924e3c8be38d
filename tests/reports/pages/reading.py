"""A page as a reader gets it, by the standard library's parser."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import PIL.Image

NAMES = ("<script>alert(1)</script>", "=1+\"$x$\" & 'y'", "道路 {{ 7 * 7 }}")


class Page(HTMLParser):
    """Text, table rows, pictures and commands, by the id of their section.

    It asserts that the page has no script, and refers to nothing outside itself.
    """

    def __init__(self, path):
        super().__init__()
        self.text, self.rows, self.pictures, self.commands = {}, {}, {}, {}
        self._section, self._cells = None, None
        source = path.read_text("utf-8")
        assert "url(" not in source and "@import" not in source
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        assert tag not in ("script", "link", "iframe", "object")
        assert not any(name.startswith("on") for name in attrs)
        assert all(attrs[key].startswith("data:") for key in attrs.keys() & {"src", "href"})
        if tag == "section":
            self._section = attrs.get("id")
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self._cells = self.rows[self._section][-1]
            self._cells.append("")
        elif attrs.get("class") == "command":
            self._cells = self.commands[self._section] = [""]
        elif tag in ("img", "image"):
            encoded = base64.b64decode(attrs.get("src", attrs.get("href")).partition(",")[2])
            pixels = np.asarray(PIL.Image.open(io.BytesIO(encoded)))
            self.pictures.setdefault(self._section, []).append(pixels)

    def handle_endtag(self, tag):
        if tag in ("td", "th", "pre"):
            self._cells = None

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if self._cells:
            self._cells[-1] += data
