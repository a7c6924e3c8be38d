"""Mapillary Vistas, with the 65 classes of version 1 that the paper uses."""

from pathlib import Path
from typing import Any

from leanseg.data.custom.classes.cells import parse_colour, tidy_name
from leanseg.data.io.text import fold, read_json
from leanseg.data.official.download import MissingData
from leanseg.data.official.pairs import data_set_of, find_pairs, first_folder, label_table
from leanseg.data.source import Colour, DataSet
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
    if not (val and listing.is_file()):
        raise MissingData("whole Mapillary Vistas", root, LAYOUT, advice=ADVICE)

    try:
        labels = read_json(listing)["labels"]
        scored = {value: _scored(value, label) for value, label in enumerate(labels)}
        kept = {value: label for value, label in scored.items() if label}
        if not kept:
            raise ValueError("no label is evaluated")
    except (ValueError, KeyError, TypeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{listing} is not Vistas' label list: {fault}. Get it again.") from None
    classes, colours = zip(*kept.values(), strict=True)
    table = label_table(list(kept), range(len(labels)))
    missing = MissingData("Mapillary Vistas training split", root, LAYOUT, advice=ADVICE)
    return data_set_of(
        train or missing, val, table, classes, colours, longer_side, mean=MEAN, std=STD
    )


def _scored(value: int, label: dict[str, Any]) -> tuple[str, Colour] | None:
    """The name and colour of a label that the benchmark scores."""
    evaluate = fold(str(label["evaluate"]))  # "false" as text must not pass for true
    if evaluate in ("false", "0"):
        return None
    name, colour = tidy_name(label["readable"]), parse_colour(label["color"])
    if evaluate not in ("true", "1") or not name or colour is None:
        raise ValueError(f'label {value} has a bad "readable", "color" or "evaluate"')
    return name, colour
