from pathlib import Path

import numpy as np
import PIL.Image

from leanseg.data.sheets import Swatch
from leanseg.engine.records.curves import Curves
from leanseg.reports.comparison.examples import Examples
from leanseg.reports.comparison.report import markdown_table, write_markdown
from leanseg.reports.comparison.results import ArmResult, Run
from leanseg.reports.comparison.tables import results_rows, score_gap, seeds_caption, seeds_rows
from tests.reports.pages.reading import NAMES

EXAMPLES = Examples(
    ["<i>.png"], ["image"], [[np.zeros((30, 40, 3), np.uint8)]], [Swatch(NAMES[1], (1, 2, 3))]
)


def run(seed, miou, memory=2**30, **more):
    losses = {step: 1 / step for step in range(1, 121) if step != 7}
    summary = dict.fromkeys(("dice", "class_dice", "class_precision", "class_recall"))
    summary |= {"miou": miou / 100, "class_iou": {}, "steps": 120, "stopped_early": False}
    summary |= {"peak_bytes": memory, "activation_bytes": memory // 2, "step_seconds": 0.25}
    return Run(Path(), seed, summary | more, Curves(losses, {1: 0.1}, {120: miou / 100}, {}))


def arm(name, scores, batch=4, **more):
    runs = [run(seed, miou, **more) for seed, miou in enumerate(scores)]
    return ArmResult(name, f"bn={name}", batch, (64, 96), runs)


def test_the_table_has_means_sample_deviations_and_ratios():
    table = markdown_table(results_rows([arm("a", [60, 62, 67]), arm("b", [50], memory=3 * 2**28)]))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    assert rows[2][:6] == ["a", "4", "64×96", "120", "63.0 ± 3.6", "1.00 GiB (1.00)"]
    assert rows[3][4:] == ["50.0", "768 MiB (0.75)", "384 MiB (0.75)", "0.250 s (1.00)"]


def test_each_seed_has_its_interval_unless_an_older_release_trained_it():
    arms = [arm("a", [60], miou_interval=[0.555, 0.64], images=12), arm("b", [50])]
    assert [row[2] for row in seeds_rows(arms)[1:]] == ["60.0 (55.5 to 64.0)", "50.0"]
    assert "which has 12." in seeds_caption(arms) and "interval" not in seeds_caption(arms[1:])


def test_the_score_gap_goes_either_way_and_owns_up_to_more_pixels():
    first = arm("a", [60, 61, 62])
    assert score_gap(arm("b", [60.5, 61.5, 62.5]), first) == (
        "b is +0.5 points from a, within their spread of 1.0."
    )
    assert score_gap(arm("b", [57, 58, 59], batch=6), first) == (
        "b is -3.0 points from a, beyond their spread of 1.0. It trained on 1.50 times the pixels."
    )
    assert "no spread" in score_gap(arm("b", [70]), first)


def test_arms_that_stop_early_are_judged_by_their_monitor_and_show_their_steps(tmp_path):
    def monitored(name, ious, steps):
        runs = [
            run(
                seed,
                60,
                class_iou={"road": iou},
                class_recall={"road": iou + 0.2},
                dice=0.7,
                steps=end,
                monitor="road",
                stopped_early=end < 120,
            )
            for seed, (iou, end) in enumerate(zip(ious, steps, strict=True))
        ]
        return arm(name, [])._replace(runs=runs)

    arms = [monitored("a", [0.4, 0.42], [120, 120]), monitored("b", [0.5, 0.52], [40, 80])]
    text = " ".join(write_markdown(tmp_path, arms, EXAMPLES, [], "").read_text("utf-8").split())
    assert "| 40–80 | 60.0 ± 0.0 | 70.0 ± 0.0 | 51.0 ± 1.4 |" in text
    assert "+10.0 points from a in IoU of road, beyond" in text and "0.50 times the pixels" in text
    assert "60.0, stopped at step 40" in text and text.endswith("| road | 61.0 | 71.0 |")


def test_the_report_has_its_figures_and_names_stay_text(tmp_path):
    classes = {"<b>|[x](y)\n": 0.5, "never_seen": None}
    arms = [arm("a", [60, 62], class_iou=classes), arm("b", [61], class_iou=classes)]
    text = write_markdown(tmp_path, arms, EXAMPLES, ["b failed."], "").read_text("utf-8")
    assert r"\<b\>\|\[x\](y)" in text and "Incomplete: b failed." in text
    assert text.splitlines()[-1].replace(" ", "") == "|never_seen|-|-|"
    for name in ("curves.png", "examples.jpg"):
        with PIL.Image.open(tmp_path / name) as figure:
            assert f"]({name})" in text and np.asarray(figure.convert("L")).std() > 5
