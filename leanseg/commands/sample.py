"""`leanseg sample`: the demo's scenes as files, laid out like an annotation tool's export."""

from pathlib import Path

import PIL.Image

from leanseg.config.schema import Config
from leanseg.data.demo import CLASSES, COLOURS, Scenes
from leanseg.data.source import Image
from leanseg.errors import UserError
from leanseg.files import PARTIAL
from leanseg.outputs import Outputs

SIZE = 128, 128
PAIRS, PHOTOS = {"train": 400, "val": 40}, 4


def run(cfg: Config) -> None:
    folder = Path(cfg.out or "sample").expanduser()
    export, outputs = folder / "export", Outputs()
    pairs = {
        (split, index): [export / split / kind / f"{index:03}.png" for kind in ("images", "masks")]
        for split, count in PAIRS.items()
        for index in range(count)
    }
    photos = [folder / "photos" / f"{number}.png" for number in range(PHOTOS)]
    files = [export / "classes.csv", *photos, *(file for pair in pairs.values() for file in pair)]
    # Among somebody's own data, these scenes would be trained on.
    held = (path for path in folder.rglob("*") if path.is_file() and path.suffix != PARTIAL)
    if folder.is_file() or (any(held) and not any(map(outputs.owns, files))):
        raise UserError(f"{folder} is there already. Delete it, or choose another with out=.")
    outputs.claim(files)

    for (split, index), pair in pairs.items():
        for path, pixels in zip(pair, Scenes(split, PAIRS[split], SIZE).load(index), strict=True):
            _save(outputs, path, pixels)
    named = enumerate(zip(CLASSES, COLOURS, strict=True))
    rows = [f"{value},{name},#{bytes(colour).hex()}\n" for value, (name, colour) in named]
    outputs.write(export / "classes.csv", "".join(["value,name,colour\n", *rows]).encode())
    unseen = Scenes("val", PAIRS["val"] + PHOTOS, SIZE)
    for index, path in enumerate(photos, PAIRS["val"]):
        _save(outputs, path, unseen.load(index)[0])
    print(f"{export}: {len(pairs)} labelled images. {folder / 'photos'}: {PHOTOS} more.")


def _save(outputs: Outputs, path: Path, pixels: Image) -> None:
    with outputs.file(path) as file:
        PIL.Image.fromarray(pixels).save(file, "PNG")
