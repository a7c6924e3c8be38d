"""The pages' parts, on figures that are made up."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from matplotlib.figure import Figure

from leanseg.config.load import load_config
from leanseg.data.palette import default_colours
from leanseg.engine.inference.evaluation import evaluate
from leanseg.engine.memory.planning.real_size import is_the_demo
from leanseg.reports.comparison.report import write_comparison_page
from leanseg.reports.comparison.results import ArmResult
from leanseg.reports.pages.charts import draw_lines, line_charts
from leanseg.reports.pages.evaluation import write_evaluation_page
from leanseg.reports.pages.repeat import repeat_run
from leanseg.reports.pages.verdict import verdict
from tests.engine.toy import INFO
from tests.reports.comparison.test_compare_report import EXAMPLES, arm, run
from tests.reports.pages.reading import NAMES, Page

OURS = {"peak_bytes": 600, "activation_bytes": 250, "step_seconds": 1.1, "miou": 0.5}
TWIN = {"peak_bytes": 1000, "activation_bytes": 500, "step_seconds": 1.0, "miou": 0.75}


@cache
def config(*overrides):
    return load_config(overrides)


@pytest.mark.parametrize(
    ("setting", "other", "said", "unsaid"),
    [
        (
            "baseline=train",
            TWIN,
            "40% less peak|50% less memory|10% more time|One seed",
            "estimate",
        ),
        ("baseline=train", TWIN | {"peak_bytes": 500}, "20% more peak|50.0% against 75.0%", "~"),
        ("baseline=train", TWIN | {"peak_bytes": 601}, "about as much peak", "0% less peak"),
        ("baseline=train", TWIN | {"peak_bytes": None}, "not measured|10% more time", "peak"),
        ("baseline=memory", TWIN | {"miou": None}, "Accuracy was not compared", "mIoU"),
        ("baseline=memory", TWIN | {"estimated": True}, "does not fit|By estimate", "%"),
        ("baseline=train", TWIN | {"old_costs": True}, "after the baseline's last step", "~"),
        ("baseline=train", None, "has not finished", "%"),
        ("baseline=none", None, "not compared", "finished"),
        ("bn=standard", None, "has no twin", "finished"),
        (f"baseline={Path.cwd()}", TWIN, "than the earlier run|no twin", "standard"),
    ],
)
def test_the_verdict_claims_only_what_was_measured(setting, other, said, unsaid):
    headline, details = verdict(OURS | {"baseline": other}, config(setting))
    text = " ".join([headline, *details])
    assert all(words in text for words in said.split("|")) and unsaid not in text


def test_a_chart_leaves_out_empty_curves_and_keeps_the_others_colours():
    a, b = ("a", [{10: 0.2, 40: 0.6}]), ("_b", [{20: 0.4}])
    none = ("none", [{}])
    whole, gapped = line_charts({"whole": [a, a, b], "empty": [none], "gapped": [a, none, b]})
    first, _, third = whole.legend
    assert gapped.legend == [first, third] and third[0] == "_b"


def test_a_line_is_the_mean_of_its_seeds_and_a_long_one_is_averaged():
    axes = Figure().subplots()
    long = {step: step % 2 for step in range(1, 30_001)}
    draw_lines(axes, [("a", [{1: 2, 2: 5}, {1: 4}]), ("b", [long])])
    seeds, averaged = axes.lines
    assert seeds.get_xydata().tolist() == [[1, 3], [2, 5]]
    assert averaged.get_ydata().tolist() == [0.5] * 150


def test_memory_bars_share_one_scale(tmp_path):
    arms = [arm("a", [60], memory=3 * 2**20, activation_bytes=2**20), arm("b", [60], memory=2**22)]
    path = write_comparison_page(tmp_path, arms, EXAMPLES, [], config())
    widths = re.findall(r'"(?:activations|rest)" style="width:([\d.]+)%', path.read_text("utf-8"))
    assert list(map(float, widths)) == [25, 50, 50, 50]
    assert "Activations take 1 MiB, and the rest 2 MiB." in Page(path).text["memory"]


def test_only_a_whole_demo_pays_for_the_estimate():
    cfg, whole = config("baseline=train"), {"steps": config().train.steps, "baseline": TWIN}
    assert is_the_demo(cfg, whole)
    assert not is_the_demo(replace(cfg, data=replace(cfg.data, name="camvid")), whole)
    for change in ({"steps": 10}, {"baseline": None}):
        assert not is_the_demo(cfg, whole | change)


def test_a_run_on_several_ranks_is_repeated_on_as_many():
    line = repeat_run(config(), Path("run"), 4).line
    assert line == "torchrun --nproc-per-node=4 -m leanseg train --config-path=run out=run_repeat"


class Map:
    """One wide image of five deep bands, whose label is its row."""

    def __len__(self):
        return 1

    def name(self, index):
        return "half a \udcff character\n.tif"

    def open(self, index):
        mask = np.arange(200, dtype=np.uint8)[:, None].repeat(3000, 1)
        return np.broadcast_to(np.float32(mask)[..., None], (200, 3000, 5)), mask


def test_many_classes_and_a_large_image_make_a_small_page(tmp_path):
    def predict(image):
        mask = np.where(image[..., 0] == 7, 150, image[..., 0]).astype(np.uint8)
        yield (slice(0, 200), slice(0, 3000)), mask, None

    names = tuple(f"class {i} " + "long " * 30 for i in range(200))
    info = replace(INFO, classes=names, colours=default_colours(200))
    predictor = Mock(classes=200, each=lambda items: ((x, predict(x[1])) for x, _ in items))
    found = evaluate(predictor, [Map()], np.arange(256, dtype=np.uint8), worst=8)
    path = write_evaluation_page(tmp_path, found, info, replace(config(), weights="run"), [])
    page = Page(path)
    is_dark = page.pictures["confusion"][0].min(2) < 128
    assert is_dark.sum() == 200 and is_dark[7, 150] and not is_dark[7, 7]
    assert page.rows["confusion"][1:] == [[names[7], names[150], "3,000", "100.0"]]
    assert r"half a \udcff character\n.tif" in page.text["worst"] and "best" not in page.text
    assert {picture.shape[1] for picture in page.pictures["worst"]} == {384}
    assert path.stat().st_size < 300_000


def test_a_comparison_has_its_tables_without_markdowns_escapes(tmp_path):
    def monitored(name, *ious):
        runs = [
            run(seed, 60, class_iou={NAMES[0]: iou}, monitor=NAMES[0])
            for seed, iou in enumerate(ious)
        ]
        return ArmResult(name, "optim.lr=[1]", 4, (64, 96), runs)

    arms = [monitored("a", 0.4, 0.42), monitored("b", 0.5, 0.52)]
    page = Page(write_comparison_page(tmp_path, arms, EXAMPLES, ["c failed."], config()))
    assert f"b is +10.0 points from a in IoU of {NAMES[0]}, beyond" in page.text["verdict"]
    assert "Incomplete: c failed." in page.text["verdict"]
    assert page.rows["classes"][1] == [NAMES[0], "41.0", "51.0"]
    assert page.rows["seeds"][1] == ["a", "optim.lr=[1]", "60.0", "60.0"]
    assert "<i>.png" in page.text["examples"] and NAMES[1] in page.text["examples"]
