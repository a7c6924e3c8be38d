"""Writes known masks in each format and layout, with the variations that users make.

A writer gets the root, a list of `Scene`s and a random generator, and returns the options that its
export needs. None of them uses leanseg.
"""

import json
from typing import NamedTuple

import numpy as np
import tifffile
from pycocotools import mask as coco_mask

from tests.data.custom.exports import HEIGHT, WIDTH, palette_picture, save

NAMES = ("background", "cat", "dog")
COLOURS = np.uint8([(0, 0, 0), (200, 30, 30), (30, 200, 60)])
WHITE = np.uint8(255)
WRITERS = {}


class Scene(NamedTuple):
    image: str  # its path below the root
    stem: str
    boxes: list  # class, left, top, right, bottom; they do not touch

    def mask(self, boxes=None):
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for label, left, top, right, bottom in self.boxes if boxes is None else boxes:
            mask[top:bottom, left:right] = label
        return mask


def writer(write):
    WRITERS[write.__name__] = write
    return write


def corners(box, inset=0):
    _, left, top, right, bottom = box
    right, bottom = right - inset, bottom - inset
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def place(root, scene, rng_choice):
    path = root / rng_choice.format(scene.stem)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def mask_name(rng):
    return rng.choice(["masks/{}", "labels/{}_mask", "images/{}_gt", "gt/mask_{}", "Masks/{}"])


def write_table(root, rng, values=(0, 1, 2)):
    rows = list(zip(values, NAMES, strict=True))
    rng.shuffle(rows)
    forms = [
        "id,name\n" + "".join(f"{value},{name}\n" for value, name in rows),
        "name;pixel value;note\n" + "".join(f"{name};{value};x\n" for value, name in rows),
        "name,seg_id\n" + "".join(f"{name},{value}\n" for value, name in rows),
        "\n".join(NAMES),
    ]
    text = rng.choice(forms).replace("\n", rng.choice(["\n", "\r\n"]))
    (root / "classes.csv").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))


@writer
def class_ids(root, scenes, rng):
    name, kind = mask_name(rng), rng.choice(["png", "bmp", "tif", "npy", "palette"])
    dtype = rng.choice([np.uint8, np.uint16, np.int32, np.float32])
    for scene in scenes:
        path, mask = place(root, scene, f"{name}.{kind.replace('palette', 'png')}"), scene.mask()
        if kind == "npy":
            np.save(path, mask.astype(dtype))
        elif kind == "tif":
            tifffile.imwrite(path, mask.astype(dtype))
        else:
            save(path, palette_picture(mask, COLOURS) if kind == "palette" else mask)
    write_table(root, rng)


@writer
def grey_levels(root, scenes, rng):
    name, levels = mask_name(rng), rng.choice([(0, 128, 255), (0, 100, 200)])
    for scene in scenes:
        save(place(root, scene, f"{name}.png"), np.uint8(levels)[scene.mask()])
    write_table(root, rng, levels)


@writer
def colours(root, scenes, rng):
    name = mask_name(rng)
    for scene in scenes:
        save(place(root, scene, f"{name}.png"), COLOURS[scene.mask()])
    table = dict(zip(NAMES, COLOURS.tolist(), strict=True))
    save(root / "colors.json", rng.choice([table, {"type": "rgb", "colors": table}]))


@writer
def planes(root, scenes, rng):
    name, kind, first = mask_name(rng), rng.choice(["tif", "npy", "last"]), rng.choice([0, 1])
    on = np.uint8(rng.choice([1, 255]) if kind != "last" else 1)
    for scene in scenes:
        stack = np.stack([scene.mask() == label for label in range(first, 3)]) * on
        if kind == "tif":
            path = place(root, scene, f"{name}.tif")
            tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "CYX"})
        else:
            np.save(place(root, scene, f"{name}.npy"), np.moveaxis(stack, 0, 2 * (kind == "last")))
    save(root / "classes.txt", "\n".join(NAMES[rng.choice([0, first]) :]))


@writer
def mask_for_each_class(root, scenes, rng):
    name = rng.choice(["masks/*/{}", "masks/{}_*", "*_masks/{}", "images/{}_*_mask", "masks/{}/*"])
    every, on = rng.random() < 0.5, rng.choice([1, 255, None])
    for scene in scenes:
        for label in (1, 2):
            if (marked := scene.mask() == label).any() or every:
                path = place(root, scene, name.replace("*", NAMES[label]) + ".png")
                save(path, marked * np.uint8(on or label))
    if rng.random() < 0.5:
        save(root / "classes.txt", "\n".join(NAMES[rng.choice([0, 1]) :]))


@writer
def mask_for_each_object(root, scenes, rng):
    name, first = rng.choice(["masks/*/{}_#", "masks/{}_*_#", "masks/{}/*_#"]), rng.choice([0, 1])
    for scene in scenes:
        for number, box in enumerate(scene.boxes, first):
            own = name.replace("*", NAMES[box[0]]).replace("#", str(number))
            save(place(root, scene, f"{own}.png"), (scene.mask([box]) > 0) * WHITE)


@writer
def table_of_pairs(root, scenes, rng):
    rows = []
    for scene in scenes:
        for box in scene.boxes:
            path = f"drawn/{rng.getrandbits(40):x}.png"
            save(root / path, scene.mask([box]) > 0)
            rows.append((scene.image, path.replace("/", rng.choice("/\\")), NAMES[box[0]]))
    rng.shuffle(rows)
    mark = rng.choice(",;\t")
    save(root / "mine.csv", "\n".join(map(mark.join, [("Image", "Mask", "Class"), *rows])))
    return {"pairs": "mine.csv"}


@writer
def coco(root, scenes, rng):
    ids = dict(zip((1, 2), sorted(rng.sample(range(1, 90), 2)), strict=True))

    def outline(scene, box):
        encoded = coco_mask.encode(np.asfortranarray(scene.mask([box]) > 0, np.uint8))
        flat = [value for corner in corners(box) for value in corner]
        rle = {"size": encoded["size"], "counts": encoded["counts"].decode()}
        return rng.choice([[flat], flat, corners(box), [corners(box)], rle])

    document = {
        "images": [
            {"id": at, "file_name": rng.choice([scene.image, scene.image.rpartition("/")[2]])}
            for at, scene in enumerate(scenes)
        ],
        "categories": [{"id": ids[label], "name": NAMES[label]} for label in ids],
        "annotations": [
            {"image_id": at, "category_id": ids[box[0]], "segmentation": outline(scene, box)}
            for at, scene in enumerate(scenes)
            for box in scene.boxes
        ],
    }
    save(root / rng.choice(["result.json", "annotations/instances.json"]), document)


@writer
def yolo(root, scenes, rng):
    for scene in scenes:
        lines = (
            " ".join([str(box[0] - 1), *(f"{x / WIDTH} {y / HEIGHT}" for x, y in corners(box))])
            for box in scene.boxes
        )
        save(root / f"labels/{scene.stem}.txt", rng.choice(["\n", "\r\n"]).join(lines))
    save(root / "data.yaml", rng.choice(["names: [cat, dog]", "names:\n  0: cat\n  1: dog"]))


@writer
def labelme(root, scenes, rng):
    for scene in scenes:
        shapes = [{"label": NAMES[box[0]], "points": corners(box, 1)} for box in scene.boxes]
        save(root / f"images/{scene.stem}.json", {"shapes": shapes, "imagePath": scene.image})


def brush(marked):
    """Label Studio's run-length code, with a long run length and one value in each run."""
    values = np.repeat(marked.reshape(-1) * 255, 4)
    starts = [0, *(np.flatnonzero(np.diff(values)) + 1)]
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
        bits += f"111{end - start - 1:016b}{values[start]:08b}"
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


@writer
def label_studio(root, scenes, rng):
    size, short = {"original_width": WIDTH, "original_height": HEIGHT}, rng.random() < 0.3
    url = rng.choice(["/data/upload/1/8a3b2c1d-{}", "/data/local-files/?d=work/images/{}"])

    def value(scene, box):
        points = [(100 * x / WIDTH, 100 * y / HEIGHT) for x, y in corners(box)]
        painted = {"rle": brush(scene.mask([box]) > 0), "brushlabels": [NAMES[box[0]]]}
        return rng.choice([painted, {"points": points, "polygonlabels": [NAMES[box[0]]]}])

    tasks = []
    for scene in scenes:
        data = {"image": url.format(scene.image.rpartition("/")[2])}
        values = [value(scene, box) for box in scene.boxes]
        results = [{"id": at, "value": one, **size} for at, one in enumerate(values)]
        whole = {"data": data, "annotations": [{"result": results}]}
        tasks.append({**data, "label": [one | size for one in values]} if short else whole)
    save(root / "project-1.json", json.dumps(tasks))
