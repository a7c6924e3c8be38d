"""Draws the loss and the validation mIoU of a run beside those of its trained twin.

python -m scripts.plot_curves runs/my_run curves.png
"""

import argparse
from pathlib import Path

from leanseg.engine.records.summary import read_summary
from leanseg.reports.comparison.figures import draw_curves
from leanseg.reports.comparison.results import ArmResult, read_run


def arm_of(folder: Path) -> ArmResult:
    summary = read_summary(folder)
    height, width = summary["crop"]
    run = read_run(folder, summary["seed"])
    return ArmResult(f"bn={summary['bn']}", "", summary["batch"], (height, width), [run])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run made with baseline=train")
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    draw_curves([arm_of(flags.run / "baseline"), arm_of(flags.run)], flags.picture)
