"""Chooses the loader's workers and cache, where data.workers and data.cache are `auto`."""

import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property

import torch

from leanseg.cache import cache_folder
from leanseg.config.data import DataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.data.io.scaling import scaled_size
from leanseg.data.items import Items
from leanseg.data.sampling.crops import TrainingCrops
from leanseg.data.sampling.decoded import DecodedCache
from leanseg.data.sampling.large import is_large
from leanseg.data.sampling.plain import PlainCrops
from leanseg.data.source import DataSet, first_pixel
from leanseg.engine.host import cores_of_rank, shared_memory_of_rank
from leanseg.engine.training.loader import PREFETCH, Loader
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.sizes import format_size

MOST_WORKERS = 16  # from the cache, they give several times what the fastest GPU takes
CORES_A_CPU_WORKER = 4  # on a CPU the network needs the cores
SHARED_MEMORY_SHARE = 0.8  # of what is free
PAYING = 1.5  # epochs that must be left, since the first one only fills the cache
LEAST_SIDE = 32  # of plain images, unless the crop is smaller: some networks take nothing tiny
PROBES = 4  # samples that are timed
# The most of a step's time that the loader may need. Workers slow each other and the trainer
# down, and without them every second of loading is a second of waiting.
WITH_WORKERS, WITHOUT_WORKERS = 0.5, 0.1


class LoaderSettings:
    """Makes a rank's `loader`, and the faster or plainer ones. All ranks must make it together."""

    def __init__(self, cfg: Config, data_set: DataSet, device: torch.device, world: World) -> None:
        self._data, self._data_set, self._source = cfg.data, data_set, data_set.train
        self._crops = training_crops(cfg.data, data_set, crop_size(cfg.data.crop), cfg.seed)
        self._cached, self._no_room = cfg.data.cache is True, ""
        self._is_cachable = not isinstance(self._source, Items)
        self._cache = DecodedCache(self._source, cache_folder("decoded"))
        self._cores = cores_of_rank(world.gather)
        self._fitting = _workers_that_fit(cfg, data_set)
        workers = cfg.data.workers
        if workers == "auto":
            wanted = self._cores // (CORES_A_CPU_WORKER if device.type == "cpu" else 1)
            workers = min(max(1, wanted), MOST_WORKERS, self._fitting)
        self.loader = Loader(
            self._crops,
            data_set.train.name,
            batch=cfg.data.batch,
            accumulate=cfg.train.accumulate,
            workers=workers,
            rank=world.rank,
            ranks=world.size,
        )

    def plain_loader(self, seed: int) -> Loader:
        """Makes a loader of unaugmented images, as whole as two can be within a batch's pixels."""
        data, profile = self._data, self._data_set.profile
        crop = crop_size(data.crop)
        pixels = data.batch * math.prod(crop)
        whole = scaled_size(*profile.small_size, scale_of(data)) if profile else crop
        share = min(1, math.sqrt(pixels / min(2, data.batch) / math.prod(whole)))
        height, width = (max(int(whole[i] * share), min(crop[i], LEAST_SIDE)) for i in (0, 1))
        size = height, width
        samples = PlainCrops(self._source, size, seed, scale_of(data), data.antialias)
        batch = min(data.batch, max(2, pixels // math.prod(size)))
        return replace(self.loader, samples=samples, batch=batch, accumulate=1)

    def is_limited_by_decoding(self, step_seconds: float) -> bool:
        if self._data.cache != "auto" or not self._is_cachable:
            return False
        indices: list[int] = []
        try:
            whole = _seconds(lambda: indices.extend(self._crops[k][2] for k in range(PROBES)))
            small = [index for index in indices if not is_large(self._source, index)]
            decoding = _seconds(lambda: [self._source.load(index) for index in small])
        except UserError:  # the loader reports a bad file when its turn comes
            return False
        loader, workers = self.loader, min(self.loader.workers, self._cores)
        needed = whole / PROBES * loader.batch * loader.accumulate / max(1, workers)
        allowed = step_seconds * (WITH_WORKERS if workers else WITHOUT_WORKERS)
        return needed > allowed and decoding > whole / 2

    def cached_loader(self, steps_left: int, say: Callable[[str], None]) -> Loader | None:
        """Makes a loader that caches decoded images. None if that would not pay, or not fit."""
        if not self._cache_bytes or steps_left < PAYING * self._steps_to_fill():
            return None
        cache, (size, missing) = self._cache, self._cache_bytes
        room = max(0, min(cache.room(), cache.free_bytes() // 2))
        if missing > room:
            self._no_room = (
                f"Decoded images would need {format_size(size)} in {cache.folder}, which can "
                f"spare {format_size(room)}: set LEANSEG_CACHE to a folder with room"
            )
            return None
        say(
            f"Decoding limits this run, so decoded images are kept in {cache.folder}: about "
            f"{format_size(size)}. Delete that folder to clear it; data.cache=false keeps none."
        )
        crops = copy(self._crops)
        crops.source, self._cached = cache, True
        return replace(self.loader, samples=crops)

    def filling_steps(self) -> int:
        """Counts the steps that still decode their images, although the cache is on."""
        return self._steps_to_fill() if self._cached else 0

    def _steps_to_fill(self) -> int:
        """Counts the steps that fill the cache: an epoch, or 0 if earlier runs have filled it."""
        filled = self._cache_bytes and not self._cache_bytes[1]
        return 0 if filled else math.ceil(len(self._source) / self.loader.images_per_step)

    @cached_property
    def _cache_bytes(self) -> tuple[int, int] | None:
        """The size of the whole cache and of what it lacks, or None if a file has gone bad."""
        try:
            return self._cache.estimated_bytes()
        except UserError:  # the loader reports it when its turn comes
            return None

    def advice(self) -> str:
        """Says what to change when steps wait for their data."""
        workers, useful = self.loader.workers, min(self._cores, self._fitting)
        if workers < useful:
            return f"Raise data.workers from {workers} to {useful}."
        if workers < self._cores:
            return (
                f"Shared memory has room for {self._fitting} loader workers, on {self._cores} "
                "cores. Raise it, as with Docker's --shm-size=8g."
            )
        if self._no_room:
            return f"{self._no_room}."
        if self._data.cache is False and self._is_cachable:
            return "Use data.cache=auto, which keeps decoded images on disk."
        return (
            f"Give the run more than its {self._cores} cores a rank, take the slowest steps out "
            "of data.augment, or move the data and LEANSEG_CACHE to a faster disk."
        )


def _workers_that_fit(cfg: Config, data_set: DataSet) -> int:
    """Counts the workers that fit in shared memory, with batches and whole validation images."""
    val = data_set.val
    pixel = first_pixel(val).nbytes + 1
    whole = 0 if is_large(val, 0) else math.prod(val.load_mask(0).shape)
    batch = cfg.data.batch * math.prod(crop_size(cfg.data.crop)) * pixel
    room = shared_memory_of_rank() * SHARED_MEMORY_SHARE - (cfg.train.accumulate + 1) * batch
    return int(min(max(0, room / (PREFETCH * (batch + whole * pixel))), 2**16))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def scale_of(data: DataConfig) -> float:
    return 1.0 if data.image_scale == "auto" else float(data.image_scale)


def training_crops(
    data: DataConfig, data_set: DataSet, crop: tuple[int, int], seed: int
) -> TrainingCrops:
    if data.cache is True:  # with auto, the trainer decides once it has timed a step
        data_set = replace(data_set, train=DecodedCache(data_set.train, cache_folder("decoded")))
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
