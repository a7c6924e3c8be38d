"""PASCAL VOC 2012, with the extra training labels of the Semantic Boundaries Dataset (SBD)."""

from pathlib import Path

from leanseg.data.official.download import Archive, MissingData
from leanseg.data.official.pairs import FilePairs, Pair, find_pairs, first_folder, label_table
from leanseg.data.palette import default_colours
from leanseg.data.source import DataSet
from leanseg.errors import UserError

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
VOC = Archive(
    "http://host.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
    "sha256:e14f763270cf193d0b5f74b169f44157a4b0c6efa708f4dd0ff78ee691763bcb",
    {"VOCdevkit/VOC2012": "VOCdevkit/VOC2012"},
)
SBD = Archive(
    "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/"
    "benchmark.tgz",
    "md5:82b4d87ceb2ed10f6038a1cba92111cb",
    {"benchmark_RELEASE": "benchmark_RELEASE"},
)
VOC_LAYOUT = """\
VOCdevkit/VOC2012/JPEGImages/*.jpg
VOCdevkit/VOC2012/SegmentationClass/*.png
VOCdevkit/VOC2012/ImageSets/Segmentation/{train,val}.txt"""
SBD_LAYOUT = """\
VOCdevkit/VOC2012/
benchmark_RELEASE/dataset/{img/*.jpg,cls/*.mat} (or VOCdevkit/VOC2012/SegmentationClassAug/*.png)"""


def open_voc(root: Path, sbd: bool | None = None) -> DataSet:
    """With `sbd=None`, the SBD labels are used if they are there. A note says which it was."""
    base = first_folder(root, "VOCdevkit/VOC2012", "VOC2012", ".")
    train, val = _listed(root, base, "train"), _listed(root, base, "val")
    notes = []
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
    table = label_table(range(len(CLASSES)), [255])
    splits = FilePairs(chosen, table), FilePairs(list(val.values()), table)
    return DataSet(*splits, CLASSES, default_colours(len(CLASSES)), notes=tuple(notes))


def _listed(root: Path, base: Path, split: str) -> dict[str, Pair]:
    listing = base / "ImageSets" / "Segmentation" / f"{split}.txt"
    stems = listing.read_text("utf-8-sig", "replace").split() if listing.is_file() else []
    if not (stems and (base / "JPEGImages").is_dir() and (base / "SegmentationClass").is_dir()):
        raise MissingData("VOC 2012", root, VOC_LAYOUT, [VOC])
    return {
        stem: (base / "JPEGImages" / f"{stem}.jpg", base / "SegmentationClass" / f"{stem}.png")
        for stem in stems
    }


def _sbd_pairs(root: Path, base: Path) -> dict[str, Pair]:
    """From the original .mat files, or from the PNG conversion that other toolkits use."""
    original = first_folder(
        root, "VOCdevkit/VOCaug/dataset", "VOCaug/dataset", "benchmark_RELEASE/dataset"
    )
    if pairs := find_pairs(original / "img", [".jpg"], original / "cls", ".mat"):
        return {image.stem: (image, mask) for image, mask in pairs}
    converted = (base / "SegmentationClassAug").glob("[!.]*.png")
    return {mask.stem: (base / "JPEGImages" / f"{mask.stem}.jpg", mask) for mask in converted}
