"""Times `leanseg check` on generated data sets of several sizes.

    python -m scripts.benchmarks check [--pairs 1000 10000] [--side 256] [--layouts masks coco]

"First" has an empty cache. "Again" is what each later training run pays. Neither includes
starting Python or drawing the contact sheet, which do not grow with the data.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.timing import Stopwatch

CLASSES = ("background", "a", "b", "c")


def write_export(root: Path, layout: str, pairs: int, side: int) -> None:
    """Writes JPEG images, and a triangle of every class for each, as PNG masks or a COCO file."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    images: list[dict[str, Any]] = []
    shapes: list[dict[str, Any]] = []
    for number in range(pairs):
        image = cv2.resize(rng.integers(0, 256, (16, 16, 3), np.uint8), (side, side))
        cv2.imwrite(str(root / f"images/{number}.jpg"), image)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": side, "width": side})
        mask = np.zeros((side, side), np.uint8)
        for label in range(1, len(CLASSES)):
            points = rng.integers(0, side, (3, 2), np.int32)
            cv2.fillPoly(mask, [points], (label,))
            outline = [points.reshape(-1).tolist()]
            shapes.append({"image_id": number, "category_id": label, "segmentation": outline})
        if layout == "masks":
            cv2.imwrite(str(root / f"masks/{number}.png"), mask)
    if layout == "masks":
        (root / "classes.txt").write_text("\n".join(CLASSES))
        return
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    document = {"images": images, "categories": categories, "annotations": shapes}
    (root / "annotations.json").write_text(json.dumps(document))


def seconds_to_check(root: Path, pairs: int) -> float:
    with Stopwatch() as watch:
        report = check_export(root, Options())
    if report.pairs != pairs or report.errors:
        raise SystemExit(f"The check found {report.pairs} pairs and {report.errors[:3]}.")
    return watch.seconds


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--side", type=int, default=256)
    layouts = ["masks", "coco"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    options = parser.parse_args(arguments)

    def measure(layout: str, pairs: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder, "export")
            os.environ["LEANSEG_CACHE"] = str(Path(folder, "cache"))
            write_export(root, layout, pairs, options.side)
            return seconds_to_check(root, pairs), seconds_to_check(root, pairs)

    measure(options.layouts[0], 10)  # pays for the imports
    print_header("Layout", "Pairs", "First, s", "ms a pair", "Again, s")
    for layout in options.layouts:
        for pairs in options.pairs:
            first, again = measure(layout, pairs)
            each = 1000 * first / pairs
            print_row(layout, f"{pairs:,}", f"{first:.1f}", f"{each:.2f}", f"{again:.1f}")
