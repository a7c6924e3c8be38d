"""Trains with the defaults on several data sets, and prints each one's mIoU and CPU time.

    python -m scripts.benchmarks accuracy alloy cracks forest retina
    python -m scripts.benchmarks accuracy alloy cracks --set train.time=80s

Each folder is an export with a train and a val split. A run makes 300 steps of 4×256×256 on one
thread. It is scored at its last step, so that val chooses nothing. Its time is the whole command's.
"""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from leanseg.engine.records.summary import read_summary
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row

SIZE = "data.crop=256", "data.batch=4", "train.steps=300", "train.device=cpu"


def train(folder: Path, seed: int, settings: Sequence[str]) -> tuple[float, float]:
    """Returns one run's last mIoU in percent, and its CPU seconds, with those of its children."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as out:
        words = "data=custom", f"data.root={folder}", *SIZE, f"seed={seed}", f"out={out}", *settings
        command = [sys.executable, "-m", "leanseg", "train", *words]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        score = 100 * read_summary(Path(out))["final_miou"]
    return score, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as key=value")
    options = parser.parse_args(arguments)
    print_header("Data", "mIoU", "By seed", "CPU seconds")
    for folder in options.folders:
        runs = [train(folder, seed, options.set) for seed in options.seeds]
        scores, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{score:.1f}" for score in scores)
        print_row(folder.name, f"{mean(scores):.1f}", each, f"{mean(seconds):.0f}")
