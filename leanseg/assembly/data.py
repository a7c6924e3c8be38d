"""From the `data` config to a data set, and to its training crops."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from leanseg.cache import cache_folder
from leanseg.choices import DATA_SETS
from leanseg.config.data import DataConfig
from leanseg.data.demo import open_demo
from leanseg.data.official.download import with_downloads
from leanseg.data.sampling.crops import TrainingCrops
from leanseg.data.sampling.decoded import DecodedCache
from leanseg.data.source import DataSet


def open_data(data: DataConfig, crop: tuple[int, int]) -> DataSet:
    """A built-in data set. `crop` is the size of the demo's scenes, and matters to no other."""
    if data.name == "demo":
        return open_demo(crop)
    if not (entry := DATA_SETS[data.name]):
        raise ValueError(f"data={data.name} is not built in")
    root = Path(data.root or f"datasets/{data.name}").expanduser()
    if data.name == "voc" and data.download and data.sbd is None:
        data = replace(data, sbd=True)
    open_it = partial(entry.open, root, *([getattr(data, entry.key)] if entry.key else []))
    data_set: DataSet = with_downloads(open_it, root) if data.download else open_it()
    return data_set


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
    )
