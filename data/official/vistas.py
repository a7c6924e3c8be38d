"""Mapillary Vistas, with the 65 classes of version 1 that the paper uses."""

from pathlib import Path

from leanseg.data.io.text import read_json
from leanseg.data.official.download import MissingData
from leanseg.data.official.pairs import data_set_of, find_pairs, first_folder, label_table
from leanseg.data.source import DataSet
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
        # A lookup, so that the text "false" is refused, and does not pass for true.
        scored = [at for at, one in enumerate(labels) if {True: 1, False: 0}[one["evaluate"]]]
        rows = [(labels[at]["readable"].strip(), bytes(labels[at]["color"])) for at in scored]
        classes, colours = zip(*((name, (r, g, b)) for name, (r, g, b) in rows), strict=True)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{listing} is not Vistas' label list ({error!r}). Get it again.") from None
    table = label_table(scored, range(len(labels)))
    missing = MissingData("Mapillary Vistas training split", root, LAYOUT, advice=ADVICE)
    return data_set_of(
        train or missing, val, table, classes, colours, longer_side, mean=MEAN, std=STD
    )
