"""`leanseg sample`: the demo's scenes as files, laid out like an annotation tool's export."""

from pathlib import Path

import PIL.Image

from leanseg.config.schema import Config
from leanseg.data.demo import CLASSES, COLOURS, Scenes
from leanseg.data.source import Image
from leanseg.errors import UserError
from leanseg.files import atomic_file, write_text

SIZE = 128, 128
PAIRS, PHOTOS = {"train": 400, "val": 40}, 4


def run(cfg: Config) -> None:
    folder = Path(cfg.out or "sample").expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is there already. Delete it, or choose another with out=.")
    export = folder / "export"
    for split, count in PAIRS.items():
        for index in range(count):
            image, mask = Scenes(split, count, SIZE).load(index)
            _save(export / split / "images" / f"{index:03}.png", image)
            _save(export / split / "masks" / f"{index:03}.png", mask)
    named = enumerate(zip(CLASSES, COLOURS, strict=True))
    rows = [f"{value},{name},#{bytes(colour).hex()}\n" for value, (name, colour) in named]
    write_text(export / "classes.csv", "".join(["value,name,colour\n", *rows]))
    unseen = Scenes("val", PAIRS["val"] + PHOTOS, SIZE)
    for number in range(PHOTOS):
        _save(folder / "photos" / f"{number}.png", unseen.load(PAIRS["val"] + number)[0])
    print(f"{export}: {sum(PAIRS.values())} labelled images. {folder / 'photos'}: {PHOTOS} more.")


def _save(path: Path, pixels: Image) -> None:
    with atomic_file(path) as file:
        PIL.Image.fromarray(pixels).save(file, "PNG")
