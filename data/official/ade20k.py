"""ADE20K's scene parsing challenge: 150 classes, stored as 1 to 150, with 0 for the rest."""

from pathlib import Path

from leanseg.data.official.download import Archive, MissingData
from leanseg.data.official.pairs import FilePairs, find_pairs, first_folder, label_table
from leanseg.data.palette import default_colours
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
    if not (train and val and listing.is_file()):
        raise MissingData("whole ADE20K", root, LAYOUT, [ARCHIVE])
    table = label_table(range(1, COUNT + 1), [0])
    colours = default_colours(COUNT + 1)[1:]  # no class is a background
    return DataSet(FilePairs(train, table), FilePairs(val, table), _names(listing), colours)


def _names(listing: Path) -> tuple[str, ...]:
    """Each class's first synonym, or all of them where two classes start with the same one."""
    rows = listing.read_text(encoding="utf-8", errors="replace").strip().splitlines()[1:]
    synonyms = [row.split("\t")[-1].strip() for row in rows]
    if len(synonyms) != COUNT:
        raise UserError(f"{listing} lists {len(synonyms)} classes, not {COUNT}. Get it again.")
    firsts = [names.split(",")[0].strip() for names in synonyms]
    return tuple(a if firsts.count(a) == 1 else b for a, b in zip(firsts, synonyms, strict=True))
