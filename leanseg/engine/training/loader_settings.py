"""Builds a run's loaders from the `data` config, and chooses their workers and their cache."""

import math
from collections import deque
from contextlib import suppress
from copy import copy
from ctypes import c_bool
from multiprocessing.sharedctypes import RawValue
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import Dataset

from leanseg.cache import cache_folder
from leanseg.config.data import DataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.data.items import Items
from leanseg.data.sampling.crops import TrainingCrops
from leanseg.data.sampling.decoded import DecodedCache
from leanseg.data.sampling.large import is_large
from leanseg.data.source import DataSet, first_pixel
from leanseg.engine.host import cores_of_rank, shared_memory_of_rank
from leanseg.engine.training.loader import PREFETCH, Loader
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.sizes import format_size

MOST_WORKERS = 16  # from the cache, they give several times what the fastest GPU takes
PROBES = 4  # samples that are timed
MOST_WAIT = 0.1  # for data, as a share of the steps' own time
WINDOW = 32  # steps. Workers deliver in bursts, so a single step's wait says little


def scale_of(data: DataConfig) -> float:
    """Reads data.image_scale, which counts as 1 while it is still `auto`."""
    return 1.0 if data.image_scale == "auto" else float(data.image_scale)


def training_crops(
    data: DataConfig, data_set: DataSet, crop: tuple[int, int], seed: int
) -> TrainingCrops:
    return TrainingCrops(
        data_set,
        crop,
        seed,
        scale=(data.scale[0], data.scale[1]),
        augment=data.augment,
        class_uniform=data.class_uniform,
        max_class_share=data.max_class_share,
        image_scale=scale_of(data),
        antialias=data.antialias,
    )


class _CachableCrops(Dataset[Any]):
    """Training crops, cut from the files or from the cache of decoded images."""

    def __init__(self, crops: TrainingCrops, cache: DecodedCache, use_cache: bool) -> None:
        self.plain, self.cached = crops, copy(crops)
        self.cached.source = cache
        self.use_cache = RawValue(c_bool, use_cache)  # shared, so that running workers see it

    def __getitem__(self, k: int) -> Any:
        return (self.cached if self.use_cache.value else self.plain)[k]


class LoaderSettings:
    """Builds a rank's `loader`, and watches that it keeps up. All ranks must use it together."""

    def __init__(self, cfg: Config, data_set: DataSet, device: torch.device, world: World) -> None:
        data, train, val, crop = cfg.data, data_set.train, data_set.val, crop_size(cfg.data.crop)
        self._data, self._world, self._cores = data, world, cores_of_rank(world.gather)
        self._cache = DecodedCache(train, cache_folder("decoded"))
        crops = training_crops(data, data_set, crop, cfg.seed)
        self._crops = _CachableCrops(crops, self._cache, data.cache is True)

        # Shared memory holds the step's batches, and each worker's batches and validation images.
        pixel, pixels = first_pixel(val).nbytes + 1, data.batch * math.prod(crop)
        val_pixels = 0 if is_large(val, 0) else math.prod(val.load_mask(0).shape)
        room = 0.8 * shared_memory_of_rank() / pixel - (cfg.train.accumulate + 1) * pixels
        self._most_workers = int(min(self._cores, max(0, room / PREFETCH / (pixels + val_pixels))))
        # On a CPU, the network itself needs most of the cores.
        wanted = max(1, self._cores // 4) if device.type == "cpu" else self._cores
        workers = min(wanted, MOST_WORKERS, self._most_workers)
        workers = workers if data.workers == "auto" else data.workers
        accumulate, ranks = cfg.train.accumulate, (world.rank, world.size)
        self.loader = Loader(self._crops, train.name, data.batch, accumulate, workers, *ranks)

        self._times: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self._timed, self._epoch = 0, math.ceil(len(train) / self.loader.images_per_step)
        self.advises = True  # until it has warned

    def observe(self, step_seconds: float, wait_seconds: float, steps_left: int) -> None:
        """Takes a step's times. It may turn the cache on, or warn that the loader is too slow."""
        self._timed += 1
        self._times.append((step_seconds, wait_seconds))
        may_cache = self._data.cache == "auto" and not isinstance(self._cache.source, Items)
        if may_cache and self._timed == 2:  # early, so that the first epoch fills the cache
            size = 0
            with suppress(UserError):  # the loader reports a bad file when its turn comes
                if self._is_limited_by_decoding(min(self._times)[0]):
                    size = self._cache_size(steps_left)
            if size := max(self._world.gather(size)):
                self._crops.use_cache.value = True
                self._world.say(
                    f"Decoding limits this run, so about {format_size(size)} of decoded images are "
                    f"kept in {self._cache.folder}. You may delete it; data.cache=false keeps none."
                )
        if self._crops.use_cache.value and self._timed <= self._epoch + 2:
            self._times.clear()  # the epoch that fills the cache says nothing about later ones
        elif len(self._times) == WINDOW:
            self.advise()

    def advise(self) -> None:
        """Warns once if the loader is too slow, and says what to change."""
        work, wait = (sum(times[column] for times in self._times) for column in (0, 1))
        if not (self.advises and len(self._times) > 2 and wait > MOST_WAIT * work):
            return
        self.advises = False
        if self.loader.workers < self._most_workers:
            fix = f"Raise data.workers from {self.loader.workers} to {self._most_workers}."
        elif self.loader.workers < self._cores:
            fix = "Give more workers room in shared memory, as with Docker's --shm-size=8g."
        else:
            fix = (
                f"Give the run more than its {self._cores} cores a rank, take slow transforms out "
                "of data.augment, or use data.cache=auto with LEANSEG_CACHE on a fast, roomy disk."
            )
        self._world.say(f"Steps wait for data, for {wait / work:.0%} of their own time. {fix}")

    def _is_limited_by_decoding(self, step_seconds: float) -> bool:
        """Times a few samples, to learn whether decoding makes the loader too slow."""
        source, workers = self._cache.source, min(self.loader.workers, self._cores)
        start = perf_counter()
        indices = [self._crops[k][2] for k in range(PROBES)]
        middle = perf_counter()
        for index in indices:
            if not is_large(source, index):
                source.load(index)
        whole, decoding = middle - start, perf_counter() - middle
        needed = whole / PROBES * self.loader.batch * self.loader.accumulate / max(1, workers)
        # Workers slow each other and the trainer down. Without them, all loading is waiting.
        return needed > step_seconds * (0.5 if workers else MOST_WAIT) and decoding > whole / 2

    def _cache_size(self, steps_left: int) -> int:
        """The bytes that the cache would take, or 0 if it would not pay or not fit."""
        cache, (size, missing) = self._cache, self._cache.estimated_bytes()
        pays = not missing or steps_left >= 1.5 * self._epoch  # the first epoch only fills it
        return size if pays and missing <= max(0, min(cache.room(), cache.free_bytes() // 2)) else 0
