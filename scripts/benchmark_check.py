"""Times the check on generated exports of several sizes, to show how it grows.

    python scripts/benchmark_check.py [--pairs 1000 10000] [--side 256] [--layouts masks coco]

"First" has an empty cache. "Again" is what each later training run pays. Neither includes
starting Python or drawing the contact sheet, which do not grow with the data.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options

CLASSES = ("background", "a", "b", "c")


def write_export(root: Path, layout: str, pairs: int, side: int) -> None:
    """JPEG images, each with a triangle of every class, as PNG masks or as one COCO file."""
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
    start = time.perf_counter()
    report = check_export(root, Options())
    seconds = time.perf_counter() - start
    if report.pairs != pairs or report.errors:
        raise SystemExit(f"The check found {report.pairs} pairs and {report.errors[:3]}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--side", type=int, default=256)
    layouts = ["masks", "coco"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    args = parser.parse_args()

    def measure(layout: str, pairs: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder, "export")
            os.environ["LEANSEG_CACHE"] = str(Path(folder, "cache"))
            write_export(root, layout, pairs, args.side)
            return seconds_to_check(root, pairs), seconds_to_check(root, pairs)

    measure(args.layouts[0], 10)  # pays for the imports
    print("| Layout | Pairs | First, s | ms a pair | Again, s |\n|---|---|---|---|---|")
    for layout in args.layouts:
        for pairs in args.pairs:
            first, again = measure(layout, pairs)
            each = 1000 * first / pairs
            print(f"| {layout} | {pairs:,} | {first:.1f} | {each:.2f} | {again:.1f} |", flush=True)


if __name__ == "__main__":
    main()
