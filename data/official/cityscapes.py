"""Cityscapes: its 34 label ids, of which the benchmark scores 19."""

from pathlib import Path

import numpy as np

from leanseg.data.official.download import MissingData
from leanseg.data.official.pairs import Listed, data_set_of, find_pairs, label_table
from leanseg.data.source import DataSet, Mask

LABELS = {  # name: label id, colour
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
CLASSES = tuple(LABELS)
LABEL_IDS = tuple(label_id for label_id, _ in LABELS.values())


def open_cityscapes(root: Path, coarse: bool = False) -> DataSet:
    """Opens Cityscapes. `coarse` adds the coarsely labelled train_extra images to train."""
    table = label_table(LABEL_IDS, [*range(34), 255])  # 255 is the licence plate's −1
    train, val = _split(root, "train", "gtFine"), _split(root, "val", "gtFine")
    if coarse and isinstance(train, list) and isinstance(val, list):
        if isinstance(extra := _split(root, "train_extra", "gtCoarse"), MissingData):
            raise extra
        train += extra
    return data_set_of(train, val, table, CLASSES, [colour for _, colour in LABELS.values()])


def to_label_ids(mask: Mask) -> Mask:
    """Turns class ids into the label ids that the evaluation server reads; ignored becomes 0."""
    table = np.zeros(256, np.uint8)
    table[: len(LABEL_IDS)] = LABEL_IDS
    return table[mask]


def _split(root: Path, split: str, labels: str) -> Listed:
    images, ending = root / "leftImg8bit" / split, f"_{labels}_labelIds.png"
    files = "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip"
    if labels == "gtCoarse":
        files = "leftImg8bit_trainextra.zip and gtCoarse.zip"
    return find_pairs(images, ["_leftImg8bit.png"], root / labels / split, ending) or MissingData(
        f"Cityscapes {split} split",
        root,
        f"leftImg8bit/{split}/CITY/*_leftImg8bit.png\n{labels}/{split}/CITY/*{ending}",
        advice=f"It needs an account, so get {files} from https://www.cityscapes-dataset.com.",
    )
