"""COCO-Stuff 2017, as the stuff challenge that the paper entered, or with all 171 classes."""

from pathlib import Path

from leanseg.data.official import pairs
from leanseg.data.official.download import Archive, MissingData, require_train
from leanseg.data.palette import default_colours
from leanseg.data.source import DataSet

# By mask value, which is the COCO id less one. A dash is an id that COCO planned and dropped.
NAMES = """
person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant - stop_sign
parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe - backpack umbrella - -
handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat baseball_glove skateboard
surfboard tennis_racket bottle - wine_glass cup fork knife spoon bowl banana apple sandwich orange
broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed - dining_table - - toilet - tv
laptop mouse remote keyboard cell_phone microwave oven toaster sink refrigerator - book clock vase
scissors teddy_bear hair_drier toothbrush - banner blanket branch bridge building-other bush cabinet
cage cardboard carpet ceiling-other ceiling-tile cloth clothes clouds counter cupboard curtain
desk-stuff dirt door-stuff fence floor-marble floor-other floor-stone floor-tile floor-wood flower
fog food-other fruit furniture-other grass gravel ground-other hill house leaves light mat metal
mirror-stuff moss mountain mud napkin net paper pavement pillow plant-other plastic platform
playingfield railing railroad river road rock roof rug salad sand sea shelf sky-other skyscraper
snow solid-other stairs stone straw structural-other table tent textile-other towel tree vegetable
wall-brick wall-concrete wall-other wall-panel wall-stone wall-tile wall-wood water-other waterdrops
window-blind window-other wood
"""
FIRST_STUFF, END = 91, 182
UNLABELLED = 255
_ZIPS = "http://images.cocodataset.org/zips"
IMAGES = {
    split: Archive(f"{_ZIPS}/{split}.zip", md5, {split: f"images/{split}"})
    for split, md5 in (
        ("train2017", "md5:cced6f7f71b7629ddf16f17bbcfab6b2"),
        ("val2017", "md5:442b8da7639aecaf257c1dceb8ba8c80"),
    )
}
MASKS = Archive(
    "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset/"
    "stuffthingmaps_trainval2017.zip",
    None,
    {split: f"annotations/{split}" for split in IMAGES},
)
LAYOUT = "images/{train2017,val2017}/*.jpg\nannotations/{train2017,val2017}/*.png"


def open_coco_stuff(root: Path, things: bool = False) -> DataSet:
    """The challenge has 91 stuff classes, and "other" for all things. `things` tells them apart."""
    names = [name.replace("_", " ") for name in NAMES.split()]
    folders = {split: root / "annotations" / split for split in IMAGES}
    challenge = {split: root / "annotations" / f"stuff_{split}_pixelmaps" for split in IMAGES}
    notes: tuple[str, ...] = ()
    if things:
        values = [value for value, name in enumerate(names) if name != "-"]
        classes = tuple(names[value] for value in values)
        table = pairs.label_table(values, [*range(END), UNLABELLED])
    else:
        classes = (*names[FIRST_STUFF:], "other")
        ids = {v: v - FIRST_STUFF if v >= FIRST_STUFF else len(classes) - 1 for v in range(END)}
        table = pairs.mapped_table(ids, [UNLABELLED])
        suits_train = challenge["train2017"].is_dir() or not folders["train2017"].is_dir()
        if challenge["val2017"].is_dir() and suits_train:
            folders = challenge  # COCO ids, with 183 for "other"
            table = pairs.label_table(range(FIRST_STUFF + 1, END + 2), [0])
            notes = ("Using the challenge's own masks, in annotations/stuff_*_pixelmaps.",)

    images = {name: pairs.first_folder(root, name, f"images/{name}") for name in IMAGES}

    def missing(name: str) -> MissingData:
        archives = [MASKS] if any(images[name].glob("*.jpg")) else [MASKS, IMAGES[name]]
        return MissingData(f"COCO-Stuff {name} split", root, LAYOUT, archives)

    train, val = (
        pairs.FilePairs(pairs.find_pairs(images[name], [".jpg"], folders[name], ".png"), table)
        for name in ("train2017", "val2017")
    )
    if not val:
        raise missing("val2017")
    colours = default_colours(len(classes) + 1)[1:]  # no class is a background
    return require_train(DataSet(train, val, classes, colours, notes=notes), missing("train2017"))
