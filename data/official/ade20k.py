"""ADE20K's scene parsing challenge: 150 classes, stored as 1 to 150, with 0 for the rest."""

from pathlib import Path

from leanseg.data.custom.classes.table import read_table
from leanseg.data.official.download import Archive, MissingData
from leanseg.data.official.pairs import data_set_of, find_pairs, first_folder, label_table
from leanseg.data.source import DataSet
from leanseg.errors import UserError

COUNT = 150
FOLDER = "ADEChallengeData2016"
ARCHIVE = Archive(
    f"http://data.csail.mit.edu/places/ADEchallenge/{FOLDER}.zip",
    "sha256:7ff1be44964418441f542a7cc1e1a650e7dc0fc275f5d23252bc9bbdbc977b29",
    {FOLDER: FOLDER},
)
LAYOUT = """\
images/{training,validation}/*.jpg
annotations/{training,validation}/*.png
objectInfo150.txt"""


def open_ade20k(root: Path) -> DataSet:
    base = first_folder(root, FOLDER, ".")
    train, val = (
        find_pairs(base / "images" / split, [".jpg"], base / "annotations" / split, ".png")
        for split in ("training", "validation")
    )
    listing = base / "objectInfo150.txt"
    if not (val and listing.is_file()):
        raise MissingData("whole ADE20K", root, LAYOUT, [ARCHIVE])
    missing = MissingData("ADE20K training split", root, LAYOUT, [ARCHIVE])
    table = label_table(range(1, COUNT + 1), [0])
    return data_set_of(train or missing, val, table, _names(listing))


def _names(listing: Path) -> tuple[str, ...]:
    """Names each class by its first synonym, or by all if another class has the same first."""
    names = {entry.value: entry.name for entry in read_table(listing).entries}
    if names.keys() != set(range(1, COUNT + 1)):
        raise UserError(f"{listing} does not list the classes 1 to {COUNT}. Get it again.")
    synonyms = [names[value] for value in range(1, COUNT + 1)]
    firsts = [own.replace(";", ",").split(",")[0].strip() for own in synonyms]
    return tuple(a if firsts.count(a) == 1 else b for a, b in zip(firsts, synonyms, strict=True))
