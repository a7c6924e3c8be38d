"""PASCAL VOC 2012, with the extra training labels of the Semantic Boundaries Dataset (SBD)."""

import re
from pathlib import Path

from leanseg.data.io.text import read_text
from leanseg.data.official.download import Archive, MissingData
from leanseg.data.official.pairs import Pair, data_set_of, find_pairs, first_folder, label_table
from leanseg.data.palette import default_colours
from leanseg.data.source import DataSet
from leanseg.errors import UserError
from leanseg.wording import printable, some

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
VOC = Archive(
    "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
    "sha256:e14f763270cf193d0b5f74b169f44157a4b0c6efa708f4dd0ff78ee691763bcb",
    {"VOCdevkit/VOC2012": "VOCdevkit/VOC2012"},
)
SBD = Archive(
    "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/"
    "benchmark.tgz",
    "md5:82b4d87ceb2ed10f6038a1cba92111cb",
    {"benchmark_RELEASE": "benchmark_RELEASE"},
)
_STEM = re.compile(r"20\d\d_\d{6}")
VOC_LAYOUT = """\
VOCdevkit/VOC2012/JPEGImages/*.jpg
VOCdevkit/VOC2012/SegmentationClass/*.png
VOCdevkit/VOC2012/ImageSets/Segmentation/{train,val}.txt"""
SBD_LAYOUT = """\
VOCdevkit/VOC2012/
benchmark_RELEASE/dataset/{img/*.jpg,cls/*.mat} (or VOCdevkit/VOC2012/SegmentationClassAug/*.png)"""


def open_voc(root: Path, sbd: bool | None = None) -> DataSet:
    """Opens VOC. With `sbd=None`, SBD's labels are used if they are there, and a note says so."""
    base = first_folder(root, "VOCdevkit/VOC2012", "VOC2012", ".")
    notes: list[str] = []
    train, val = _listed(base, "train", notes), _listed(base, "val", notes)
    if not val:
        raise MissingData("VOC 2012", root, VOC_LAYOUT, [VOC])
    table, colours = label_table(range(len(CLASSES)), [255]), default_colours(len(CLASSES))
    # A copy of the validation files may well keep train.txt.
    if not train or _kinds_present(train) < _kinds_present(val):
        missing = MissingData("VOC 2012 train split", root, VOC_LAYOUT, [VOC])
        return data_set_of(missing, [*val.values()], table, CLASSES, colours, notes=tuple(notes))
    extra = {} if sbd is False else _sbd_pairs(root, base)
    if extra:
        notes.append(f"SBD adds {len(extra.keys() - train.keys() - val.keys())} training images.")
    elif sbd:
        raise MissingData("SBD labels", root, SBD_LAYOUT, [SBD], "data.sbd=false does without.")
    elif sbd is None:
        notes.append(
            "Found no SBD labels, which published results train on: data.download=true gets them."
        )
    if shared := train.keys() & val.keys():
        notes.append(f"{len(shared)} images of val.txt are in train.txt too, and are left out.")

    # VOC's own masks are the finer ones. SBD covers most of VOC's val images, which must stay out.
    chosen = [pair for stem, pair in sorted((extra | train).items()) if stem not in val]
    if not chosen:
        raise UserError(f"Every image of train.txt in {base} is in val.txt. Get the lists again.")
    return data_set_of(chosen, [*val.values()], table, CLASSES, colours, notes=tuple(notes))


def _listed(base: Path, split: str, notes: list[str]) -> dict[str, Pair]:
    """Reads a split's list, and passes over any title or footer. Adds those to `notes`."""
    listing = base / "ImageSets" / "Segmentation" / f"{split}.txt"
    images, masks = base / "JPEGImages", base / "SegmentationClass"
    lines = read_text(listing).split("\n") if listing.is_file() else []
    rows = list(filter(None, map(_cells, lines)))
    if not (rows and images.is_dir() and masks.is_dir()):
        return {}
    known = {file.stem for file in masks.iterdir()}
    named = [[cell for cell in row if cell in known or _STEM.fullmatch(cell)] for row in rows]
    places = [place for place, own in enumerate(named) if own] or [0, len(rows) - 1]
    first, end = places[0], places[-1] + 1
    if around := [" ".join(row) for row in rows[:first] + rows[end:]]:
        notes.append(printable(f"Lines of {listing.name} that name no image: {some(around)}."))
    # An odd line among the others stays, so that the check reports it.
    stems = (stem for place in range(first, end) for stem in named[place] or rows[place][:1])
    return {stem: (images / f"{stem}.jpg", masks / f"{stem}.png") for stem in stems}


def _kinds_present(pairs: dict[str, Pair]) -> set[int]:
    """Says which kinds of file exist for any pair: 0 for images, and 1 for masks."""
    return {kind for kind in (0, 1) if any(pair[kind].is_file() for pair in pairs.values())}


def _cells(line: str) -> list[str]:
    """Splits a line into names, without the folders and extensions in other toolkits' lists."""
    cells = re.findall(r"[^\s,;|\"'\0\u200b]+", line)
    return [re.sub(r"(?i)^.*[\\/]|\.(jpg|png)$", "", cell) for cell in cells]


def _sbd_pairs(root: Path, base: Path) -> dict[str, Pair]:
    """Finds SBD's original .mat files, or the PNG conversion that other toolkits use."""
    original = first_folder(
        root, "VOCdevkit/VOCaug/dataset", "VOCaug/dataset", "benchmark_RELEASE/dataset"
    )
    if pairs := find_pairs(original / "img", [".jpg"], original / "cls", ".mat"):
        return {image.stem: (image, mask) for image, mask in pairs}
    converted = (base / "SegmentationClassAug").glob("[!.]*.png")
    return {mask.stem: (base / "JPEGImages" / f"{mask.stem}.jpg", mask) for mask in converted}
