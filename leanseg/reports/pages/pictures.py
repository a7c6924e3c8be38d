"""Pictures that lie inside a page, with their titles and legends."""

import base64
import io
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.palette import colourise, mistakes, shrunk
from leanseg.data.sheets import Swatch, legend_of
from leanseg.data.source import Colour
from leanseg.engine.inference.examples import Example


class Strip(NamedTuple):
    """Several views of one image."""

    path: str
    remark: str
    panels: list[tuple[str, str]]  # a title, and a data URL
    legend: Sequence[Swatch] = ()

    @property
    def name(self) -> str:
        """With its folder, since many exports repeat their file names."""
        return "/".join(PurePath(self.path).parts[-2:])


def data_url(pixels: NDArray[np.uint8], kind: str = "jpeg") -> str:
    encoded = io.BytesIO()
    PIL.Image.fromarray(pixels).save(encoded, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def example_strip(example: Example, classes: Sequence[str], colours: Sequence[Colour]) -> Strip:
    """Masks are solid and lossless, so that their colours are exactly the legend's."""
    score = example.score
    picture, truth, predicted = shrunk(example.image, example.truth, example.predicted)
    panels = [
        ("image", data_url(picture)),
        ("label", data_url(colourise(truth, colours), "png")),
        ("prediction", data_url(colourise(predicted, colours), "png")),
        ("wrong pixels, in red", data_url(mistakes(picture, truth, predicted))),
    ]
    remark = f"{score.wrong:.1%} of its labelled pixels are wrong"
    return Strip(score.name, remark, panels, legend_of((truth, predicted), classes, colours))
