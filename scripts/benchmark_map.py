"""Measures the peak memory of `leanseg predict` on generated GeoTIFFs. Needs Linux.

    python -m scripts.benchmark_map --sides 20000 40000 --rows 2500

The network is DeepLabV3+ on ResNet-18, with random weights.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio

from leanseg.data.palette import default_colours
from leanseg.data.source import IMAGENET_MEAN, IMAGENET_STD, blocks
from leanseg.engine.records.weights import ModelInfo, save_weights
from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.processes import python_command, python_environment


def write_map(path: Path, side: int, rows: int) -> None:
    """RGB blotches in the first `rows` rows. The others are no-data."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sides", type=int, nargs="+", default=[20_000, 40_000])
    parser.add_argument("--rows", type=int, default=2**31, help="that hold data; all by default")
    parser.add_argument("--classes", type=int, default=12)
    args, settings = parser.parse_known_args()
    print("| Megapixels | Rows with data | Peak, GiB | Minutes |\n|---|---|---|---|")
    for side in args.sides:
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder, "model.safetensors"), args.classes)
            write_map(Path(folder, "map.tif"), side, args.rows)
            words = "weights=model.safetensors", "input=map.tif", "predict.format=geotiff"
            command, start = python_command("leanseg", "predict", *words, *settings), time.time()
            child = subprocess.Popen(
                command, cwd=folder, env=python_environment(), stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit("The prediction failed.")
        size = f"{side**2 / 1e6:,.0f} | {min(args.rows, side):,}"
        print(f"| {size} | {usage.ru_maxrss / 2**20:.2f} | {(time.time() - start) / 60:.1f} |")


if __name__ == "__main__":
    main()
