"""COCO-Stuff 2017, as the stuff challenge that the paper entered, or with all 171 classes."""

from pathlib import Path

from leanseg.data.official.download import Archive, MissingData
from leanseg.data.official.pairs import Listed, data_set_of, find_pairs, first_folder, label_table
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
    """Opens the challenge's 91 stuff classes and "other", or with `things` all 171 classes."""
    names = [name.replace("_", " ") for name in NAMES.split()]
    masks = "annotations/{}"
    notes: tuple[str, ...] = ()
    if things:
        values = [value for value, name in enumerate(names) if name != "-"]
        classes = [names[value] for value in values]
        table = label_table(values, [*range(END), UNLABELLED])
    else:
        classes = [*names[FIRST_STUFF:], "other"]
        table = label_table(range(FIRST_STUFF, END), [UNLABELLED], last=range(FIRST_STUFF))
        challenge = "annotations/stuff_{}_pixelmaps"
        train, val = ((root / challenge.format(name)).is_dir() for name in IMAGES)
        if val and (train or not (root / masks.format("train2017")).is_dir()):
            masks = challenge  # COCO ids, with 183 for "other"
            table = label_table(range(FIRST_STUFF + 1, END + 2), [0])
            notes = ("Using the challenge's own masks, in annotations/stuff_*_pixelmaps.",)

    def split(name: str) -> Listed:
        images = first_folder(root, name, f"images/{name}")
        archives = [MASKS] if any(images.glob("*.jpg")) else [MASKS, IMAGES[name]]
        pairs = find_pairs(images, [".jpg"], root / masks.format(name), ".png")
        return pairs or MissingData(f"COCO-Stuff {name} split", root, LAYOUT, archives)

    return data_set_of(split("train2017"), split("val2017"), table, classes, notes=notes)
