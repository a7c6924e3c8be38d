"""Measures the peak memory of `leanseg predict` on generated GeoTIFFs. Needs Linux.

    python -m scripts.benchmarks map --sides 20000 40000 --rows 2500

The network is DeepLabV3+ on ResNet-18, with random weights. Any other arguments go to `predict`.
"""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio

from leanseg.data.palette import default_colours
from leanseg.data.source import IMAGENET_MEAN, IMAGENET_STD, blocks
from leanseg.engine.records.weights import ModelInfo, save_weights
from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.processes import python_command, python_environment
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.timing import Stopwatch


def write_map(path: Path, side: int, rows: int) -> None:
    """Writes a GeoTIFF with RGB blotches in the first `rows` rows. The others are no-data."""
    rng = np.random.default_rng(0)
    shape = {"height": side, "width": side, "count": 3, "dtype": "uint8", "nodata": 0}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 46e5)}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**26),  # a child's peak starts from its parent's size
        rasterio.open(path, "w", tiled=True, compress="deflate", **shape, **place) as file,
    ):
        for window in blocks((min(rows, side), side)):
            height, width = (span.stop - span.start for span in window)
            pixels = rng.integers(1, 256, (3, 64, 64), np.uint8).repeat(16, 1).repeat(16, 2)
            where = rasterio.windows.Window.from_slices(*window)
            file.write(pixels[:, :height, :width], window=where)


def write_model(path: Path, classes: int) -> None:
    spec = ModelSpec(classes=classes, head="deeplab_plus", backbone="resnet18")
    names, colours = tuple(map(str, range(classes))), default_colours(classes)
    info = ModelInfo(spec, names, colours, IMAGENET_MEAN, IMAGENET_STD, (512, 512))
    save_weights(path, build_model(spec, norm="standard", lean=False), info)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[20_000, 40_000])
    parser.add_argument("--rows", type=int, default=2**31, help="that hold data; all by default")
    parser.add_argument("--classes", type=int, default=12)
    options, settings = parser.parse_known_args(arguments)
    print_header("Megapixels", "Rows with data", "Peak, GiB", "Minutes")
    for side in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder, "model.safetensors"), options.classes)
            write_map(Path(folder, "map.tif"), side, options.rows)
            words = "weights=model.safetensors", "input=map.tif", "predict.format=geotiff"
            command = python_command("leanseg", "predict", *words, *settings)
            with Stopwatch() as watch:
                child = subprocess.Popen(
                    command, cwd=folder, env=python_environment(), stdout=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit("The prediction failed.")
        size = f"{side**2 / 1e6:,.0f}", f"{min(options.rows, side):,}"
        print_row(*size, f"{usage.ru_maxrss / 2**20:.2f}", f"{watch.seconds / 60:.1f}")
