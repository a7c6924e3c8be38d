"""Mapillary Vistas, with the 65 classes of version 1 that the paper uses."""

from pathlib import Path

from leanseg.data.official.download import MissingData
from leanseg.data.official.pairs import FilePairs, find_pairs, first_folder, label_table
from leanseg.data.source import DataSet
from leanseg.data.text import read_json
from leanseg.errors import UserError

# The authors' statistics, which their Vistas model expects.
MEAN = tuple(255 * value for value in (0.41738699, 0.45732192, 0.46886091))
STD = tuple(255 * value for value in (0.25685097, 0.26509955, 0.29067996))
LAYOUT = """\
config.json (or config_v1.2.json)
{training,validation}/images/*.jpg
{training,validation}/labels/*.png (or v1.2/labels/*.png)"""
ADVICE = "It needs an account, so get it from https://www.mapillary.com/dataset/vistas."


def open_vistas(root: Path, longer_side: int | None = None) -> DataSet:
    # The version 2 download holds the old labels too, as v1.2.
    both_versions = (root / "config_v1.2.json").is_file()
    listing = root / ("config_v1.2.json" if both_versions else "config.json")
    masks = "v1.2/labels" if both_versions else "labels"
    folders = first_folder(root, "train", "training"), first_folder(root, "val", "validation")
    train, val = (find_pairs(at / "images", [".jpg"], at / masks, ".png") for at in folders)
    if not (train and val and listing.is_file()):
        raise MissingData("whole Mapillary Vistas", root, LAYOUT, advice=ADVICE)

    try:
        labels = read_json(listing)["labels"]
        scored = {value: label for value, label in enumerate(labels) if label["evaluate"]}
        classes = tuple(label["readable"] for label in scored.values())
        colours = tuple(tuple(label["color"]) for label in scored.values())
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{listing} is not Vistas' label list ({error!r}). Get it again.") from None
    table = label_table(list(scored), range(len(labels)))
    splits = FilePairs(train, table, longer_side), FilePairs(val, table, longer_side)
    return DataSet(*splits, classes, colours, MEAN, STD)
