"""Times `leanseg predict` for each added image, against a script on the model's own ONNX file.

    python -m scripts.benchmarks predict runs/camvid CamVid/val

The photos are resized to each size, and saved as JPEGs. The script reads each, runs ONNX Runtime in
float32 and writes the mask. `predict` also writes its overlay and measurements. Both first run on
one image, whose time is taken off. They take turns, and each one's fastest round counts.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnxruntime
import PIL.Image
import torch

import leanseg
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.commands import quietly
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.timing import Stopwatch, take_turns

PRECISIONS = "auto", "fp32"


def with_onnx(model: Path, photos: Path, out: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options)
    for path in sorted(photos.iterdir()):
        image = np.asarray(PIL.Image.open(path).convert("RGB"), np.float32).transpose(2, 0, 1)
        (labels,) = session.run(["labels"], {"image": image[None]})
        PIL.Image.fromarray(labels[0].astype(np.uint8)).save(out / f"{path.stem}.png")


def with_leanseg(weights: Path, device: str, precision: str, photos: Path, out: Path) -> None:
    words = f"weights={weights}", f"train.precision={precision}", f"train.device={device}"
    quietly("predict", *words, f"input={photos}", f"out={out}")


def seconds(run: Callable[[Path, Path], None], photos: Path) -> float:
    with tempfile.TemporaryDirectory() as out, Stopwatch() as watch:
        run(photos, Path(out))
    return watch.seconds


def resized(photos: list[Path], size: tuple[int, int], count: int, folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(islice(cycle(photos), count)):
        PIL.Image.open(path).convert("RGB").resize(size).save(folder / f"{number}.jpg", quality=90)
    return folder


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["208x176", "1400x1050"])
    parser.add_argument("--megapixels", type=float, default=4, help="that are added in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="leanseg's; the script stays on the CPU")
    options = parser.parse_args(arguments)
    photos = sorted(options.photos.iterdir())
    print_header("Size", "ONNX Runtime, ms", *(f"{name}: ms, of that" for name in PRECISIONS))
    with tempfile.TemporaryDirectory() as scratch:
        quietly("export", f"weights={options.weights}", f"out={scratch}")
        rivals = {"onnx": partial(with_onnx, Path(scratch, "model.onnx"))}
        rivals |= {
            name: partial(with_leanseg, options.weights, options.device, name)
            for name in PRECISIONS
        }
        for name in options.sizes:
            width, height = map(int, name.split("x"))
            added = max(1, round(options.megapixels * 1e6 / (width * height)))
            folders = [
                resized(photos, (width, height), count, Path(scratch, f"{name}-{count}"))
                for count in (1, 1 + added)
            ]
            timers = {
                f"{rival}{at}": partial(seconds, run, folder)
                for rival, run in rivals.items()
                for at, folder in enumerate(folders)
            }
            best = {key: min(times) for key, times in take_turns(timers, options.rounds).items()}
            onnx, *ours = ((best[f"{rival}1"] - best[f"{rival}0"]) / added for rival in rivals)
            cells = (f"{1e3 * each:,.1f}, {each / onnx:.2f}" for each in ours)
            print_row(name, f"{1e3 * onnx:,.1f}", *cells)
    models = (leanseg.load(options.weights, device=options.device, precision=p) for p in PRECISIONS)
    masks = [model.predict(photos) for model in models]
    equal = np.concatenate([(a == b).ravel() for a, b in zip(*masks, strict=True)]).mean()
    print(f"\nAt the photos' own size, {equal:.3%} of the pixels equal float32's.")
