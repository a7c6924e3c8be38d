"""Times the loader, in training crops a second for each core.

    python -m scripts.benchmarks loader [--root CITYSCAPES] [--crop 512 1024]

It reads 2048×1024 PNGs with the Cityscapes recipe. Without `--root` it writes PNGs of smooth
noise that compress about as well as street scenes.
"""

import math
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import PIL.Image
import torch

from leanseg.config.load import load_config
from leanseg.data.io.scaling import scaled_size
from leanseg.data.official.cityscapes import open_cityscapes, to_label_ids
from leanseg.data.official.pairs import FilePairs
from leanseg.data.sampling.crops import TrainingCrops, draw_placement, padded
from leanseg.data.sampling.decoded import DecodedCache
from leanseg.data.source import IGNORE
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.loader_settings import LoaderSettings, training_crops
from leanseg.engine.training.world import World
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.timing import Stopwatch, Timer, take_turns

IMAGES = 4
GPU_STEP = 0.05  # seconds: what the loader is told that it has to keep up with


def write_scenes(root: Path, height: int, width: int) -> None:
    rng = np.random.default_rng(0)
    for number, split in enumerate(["train"] * IMAGES + ["val"]):
        coarse = rng.uniform(40, 200, (height // 16, width // 16, 3))
        image = cv2.resize(coarse, (width, height)) + rng.normal(0, 0.6, (height, width, 3))
        labels = to_label_ids(rng.integers(0, 19, (16, 32), np.uint8))
        mask = cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST)
        for pixels, kind, ending in ((image, "leftImg8bit", ""), (mask, "gtFine", "_labelIds")):
            path = root / kind / split / "city" / f"{number}_{kind}{ending}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(pixels.astype(np.uint8)).save(path)


def scale_then_crop(crops: TrainingCrops, k: int) -> None:
    """Makes a crop in the usual order, which scales the whole image and throws most of it away."""
    rng = np.random.default_rng(k)
    image, mask = crops.source.load(k % len(crops.source))
    size = scaled_size(len(mask), mask.shape[1], rng.uniform(*crops.scale))
    image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)
    labels = cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    source, target = draw_placement(size, crops.crop, rng)
    image = padded(image[source], target, crops.crop, crops.fill)
    crops.augmentation(image, padded(labels[source], target, crops.crop, IGNORE), rng)


def crop_timer(make: Callable[[int], object], count: int) -> Timer:
    """Makes a timer whose k-th call makes crop k, so that all rivals get the same numbers."""
    numbers = iter(range(count))

    def timed() -> float:
        k = next(numbers)
        with Stopwatch() as watch:
            make(k)
        return watch.seconds

    return timed


def measure(root: Path, cache: Path, crop: tuple[int, int], count: int) -> None:
    data = load_config(["data=cityscapes", "data.max_class_share=1"]).data
    data_set = open_cityscapes(root)
    assert isinstance(data_set.train, FilePairs)
    source = replace(data_set.train, pairs=data_set.train.pairs[:IMAGES])
    plain, cached = (
        training_crops(data, replace(data_set, train=train), crop, seed=0)
        for train in (source, DecodedCache(source, cache))
    )
    rivals: dict[str, Callable[[int], object]] = {
        "decoding alone": lambda k: source.load(k % len(source)),
        "scale, then crop": lambda k: scale_then_crop(plain, k),
        "crop, then scale": plain.__getitem__,
        "scale, then crop, from the cache": lambda k: scale_then_crop(cached, k),
        "crop, then scale, from the cache": cached.__getitem__,
    }
    for k in range(len(source)):  # fills the cache, and sets OpenCV to one thread
        cached[k]
    seconds = take_turns({name: crop_timer(make, count) for name, make in rivals.items()}, count)

    height, width = source.load_mask(0).shape
    megabytes = statistics.mean(image.stat().st_size for image, _ in source.pairs) / 1e6
    print(f"Crops of {crop[0]}×{crop[1]} from {width}×{height} PNGs of {megabytes:.1f} MB\n")
    print_header("Loader", "Crops a second, for each core")
    for name, times in seconds.items():
        print_row(name, f"{1 / statistics.mean(times):.1f}")


def measure_defaults(root: Path, crop: tuple[int, int], count: int) -> None:
    """Times batches as the trainer gets them, with data.workers and data.cache left at auto."""
    cfg = load_config(["data=cityscapes", f"data.crop=[{crop[0]},{crop[1]}]"])
    data_set = open_cityscapes(root)
    assert isinstance(data_set.train, FilePairs)
    data_set = replace(data_set, train=replace(data_set.train, pairs=data_set.train.pairs[:IMAGES]))
    loading = LoaderSettings(cfg, data_set, torch.device("cuda"), World())

    def rate(loader: Loader, batches: int) -> float:
        with closing(loader.batches(0, batches + loader.workers, pinned=False)) as read:
            list(islice(read, loader.workers))  # the workers' start, and the cache's filling
            with Stopwatch() as watch:
                crops = sum(len(images) for images, _, _ in read)
            return crops / watch.seconds / max(1, loader.workers)

    batches = math.ceil(count / cfg.data.batch) * max(1, loading.loader.workers)
    workers = f"through {loading.loader.workers} workers"
    rates = {f"first epoch, {workers}": rate(loading.loader, batches)}
    for _ in range(2):  # the steps after which it decides on the cache
        loading.observe(GPU_STEP, 0, steps_left=10 * batches)
    rates[f"later epochs, {workers}"] = rate(loading.loader, 10 * batches)
    rates["later epochs, in one process"] = rate(replace(loading.loader, workers=0), 5 * batches)
    for name, value in rates.items():
        print_row(f"the defaults in batches: {name}", f"{value:.1f}")


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--root", type=Path, help="a Cityscapes folder")
    parser.add_argument("--crop", type=int, nargs=2, default=(512, 1024), metavar=("H", "W"))
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 2048), metavar=("H", "W"))
    parser.add_argument("--crops", type=int, default=60, help="how many to time")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        if options.root is None:
            write_scenes(Path(scratch), *options.size)
        crop = options.crop[0], options.crop[1]
        measure(options.root or Path(scratch), Path(scratch, "cache"), crop, options.crops)
        with mock.patch.dict(os.environ, LEANSEG_CACHE=str(Path(scratch, "defaults"))):
            measure_defaults(options.root or Path(scratch), crop, options.crops)
