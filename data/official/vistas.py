"""Mapillary Vistas, with the 65 classes of version 1 that the paper uses."""

from pathlib import Path

from leanseg.data.io.text import read_json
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
# In the order of the label values. The authors' weights do not name their classes.
_LABELS: dict[str, Colour] = {
    "Bird": (165, 42, 42),
    "Ground Animal": (0, 192, 0),
    "Curb": (196, 196, 196),
    "Fence": (190, 153, 153),
    "Guard Rail": (180, 165, 180),
    "Barrier": (90, 120, 150),
    "Wall": (102, 102, 156),
    "Bike Lane": (128, 64, 255),
    "Crosswalk - Plain": (140, 140, 200),
    "Curb Cut": (170, 170, 170),
    "Parking": (250, 170, 160),
    "Pedestrian Area": (96, 96, 96),
    "Rail Track": (230, 150, 140),
    "Road": (128, 64, 128),
    "Service Lane": (110, 110, 110),
    "Sidewalk": (244, 35, 232),
    "Bridge": (150, 100, 100),
    "Building": (70, 70, 70),
    "Tunnel": (150, 120, 90),
    "Person": (220, 20, 60),
    "Bicyclist": (255, 0, 0),
    "Motorcyclist": (255, 0, 100),
    "Other Rider": (255, 0, 200),
    "Lane Marking - Crosswalk": (200, 128, 128),
    "Lane Marking - General": (255, 255, 255),
    "Mountain": (64, 170, 64),
    "Sand": (230, 160, 50),
    "Sky": (70, 130, 180),
    "Snow": (190, 255, 255),
    "Terrain": (152, 251, 152),
    "Vegetation": (107, 142, 35),
    "Water": (0, 170, 30),
    "Banner": (255, 255, 128),
    "Bench": (250, 0, 30),
    "Bike Rack": (100, 140, 180),
    "Billboard": (220, 220, 220),
    "Catch Basin": (220, 128, 128),
    "CCTV Camera": (222, 40, 40),
    "Fire Hydrant": (100, 170, 30),
    "Junction Box": (40, 40, 40),
    "Mailbox": (33, 33, 33),
    "Manhole": (100, 128, 160),
    "Phone Booth": (142, 0, 0),
    "Pothole": (70, 100, 150),
    "Street Light": (210, 170, 100),
    "Pole": (153, 153, 153),
    "Traffic Sign Frame": (128, 128, 128),
    "Utility Pole": (0, 0, 80),
    "Traffic Light": (250, 170, 30),
    "Traffic Sign (Back)": (192, 192, 192),
    "Traffic Sign (Front)": (220, 220, 0),
    "Trash Can": (140, 140, 20),
    "Bicycle": (119, 11, 32),
    "Boat": (150, 0, 255),
    "Bus": (0, 60, 100),
    "Car": (0, 0, 142),
    "Caravan": (0, 0, 90),
    "Motorcycle": (0, 0, 230),
    "On Rails": (0, 80, 100),
    "Other Vehicle": (128, 64, 64),
    "Trailer": (0, 0, 110),
    "Truck": (0, 0, 70),
    "Wheeled Slow": (0, 0, 192),
    "Car Mount": (32, 32, 32),
    "Ego Vehicle": (120, 10, 10),
}
CLASSES, COLOURS = tuple(_LABELS), tuple(_LABELS.values())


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
