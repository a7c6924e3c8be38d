"""Times every command and Python function on small and large inputs, with the start-up apart.

    python -m scripts.benchmarks commands --only check evaluate

The inputs are generated scenes, and the model is DeepLabV3+ on ResNet-18 after two steps. A
command's whole time is that of a new process, and its work is the time of a second call in a
process that has made one. The rest is start-up. Caches on disk are warm.
"""

import contextlib
import io
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import PIL.Image

import leanseg
from leanseg.data.demo import CLASSES, Scenes
from leanseg.processes import python_command, python_environment
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.commands import quietly
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.timing import Stopwatch

INPUTS = {"small": (4, 256), "large": (16, 1024)}  # the images in each split, and their side
NETWORK = "model=deeplab_plus backbone=resnet18 model.pretrained=false data.crop=256 data.batch=2"
DATA = "data=custom data.root=export"
COMMANDS = {
    "train": f"{DATA} {NETWORK} train.steps=2 baseline=none",
    "check": DATA,
    "evaluate": "weights=run",
    "predict": "weights=run input=export/val/images",
    "export": "weights=run",
    "fit": f"{DATA} {NETWORK} memory.budget=1GiB",
    "compare": f"{DATA} {NETWORK} train.steps=2 compare.seeds=[0]",
    "sample": "",
}


def write_export(images: int, side: int) -> None:
    for split in ("train", "val"):
        for number in range(images):
            pair = Scenes(split, images, (side, side)).load(number)
            for kind, pixels in zip(("images", "masks"), pair, strict=True):
                (folder := Path("export", split, kind)).mkdir(parents=True, exist_ok=True)
                PIL.Image.fromarray(pixels).save(folder / f"{number}.png")
    Path("export/classes.txt").write_text("\n".join(CLASSES))


def functions() -> dict[str, Callable[[], object]]:
    model, photos = leanseg.load("run"), sorted(Path("export/val/images").iterdir())
    mask = model.predict(photos[0])
    return {
        "load": partial(leanseg.load, "run"),
        "model.predict": partial(model.predict, photos),
        "model.probabilities": partial(model.probabilities, photos),
        "measure": partial(leanseg.measure, mask, model.classes),
        "polygons": partial(leanseg.polygons, mask, model.classes),
    }


def fastest(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        with contextlib.redirect_stderr(io.StringIO()), Stopwatch() as watch:
            work()
        times.append(watch.seconds)
    return min(times)


def time_command(name: str, rounds: int) -> tuple[float, float]:
    """Returns the seconds of a new process, and of the work alone."""

    def words() -> list[str]:
        return [name, *COMMANDS[name].split(), f"out={tempfile.mkdtemp(dir='.')}"]

    def process() -> None:
        command = python_command("leanseg", *words())
        subprocess.run(command, env=python_environment(), capture_output=True, check=True)

    work = fastest(lambda: quietly(*words()), rounds + 1)
    return fastest(process, rounds), work


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("--only", nargs="+", help="commands or functions; all by default")
    parser.add_argument("--inputs", nargs="+", choices=tuple(INPUTS), default=tuple(INPUTS))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args(arguments)
    rows = []  # printed at the end, since the runs of `compare` print too
    for size in options.inputs:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_export(*INPUTS[size])
            quietly("train", *COMMANDS["train"].split(), "out=run")
            for name in (name for name in COMMANDS if name in (options.only or COMMANDS)):
                whole, work = time_command(name, options.rounds)
                rows.append((name, size, f"{whole:.1f}", f"{whole - work:.1f}", f"{work:.2f}"))
            for name, call in functions().items():
                if name in (options.only or [name]):
                    rows.append((name, size, "", "", f"{fastest(call, options.rounds):.3f}"))
    print_header("", "Input", "Whole, s", "Start-up, s", "Work, s")
    for row in rows:
        print_row(*row)
