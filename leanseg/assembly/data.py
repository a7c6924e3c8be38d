"""From the `data` config to a data set, and to its training crops."""

from dataclasses import replace
from pathlib import Path

from leanseg.cache import cache_folder
from leanseg.config.data import DataConfig
from leanseg.data.demo import open_demo
from leanseg.data.official.ade20k import open_ade20k
from leanseg.data.official.camvid import open_camvid
from leanseg.data.official.cityscapes import open_cityscapes
from leanseg.data.official.coco_stuff import open_coco_stuff
from leanseg.data.official.download import with_downloads
from leanseg.data.official.vistas import open_vistas
from leanseg.data.official.voc import open_voc
from leanseg.data.sampling.crops import TrainingCrops
from leanseg.data.sampling.decoded import DecodedCache
from leanseg.data.source import DataSet


def open_data(data: DataConfig, crop: tuple[int, int]) -> DataSet:
    """A built-in data set. `crop` is the size of the demo's scenes, and matters to no other."""
    if data.name == "demo":
        return open_demo(crop)
    root = Path(data.root or f"datasets/{data.name}").expanduser()
    if data.download:
        return with_downloads(lambda: _open_official(data, root), root)
    return _open_official(data, root)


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


def _open_official(data: DataConfig, root: Path) -> DataSet:
    match data.name:
        case "camvid":
            return open_camvid(root, data.val_split)
        case "cityscapes":
            return open_cityscapes(root, data.coarse)
        case "voc":
            return open_voc(root, True if data.download and data.sbd is None else data.sbd)
        case "ade20k":
            return open_ade20k(root)
        case "coco_stuff":
            return open_coco_stuff(root, data.things)
        case "vistas":
            return open_vistas(root, data.longer_side)
    raise ValueError(f"data={data.name} is not built in")
