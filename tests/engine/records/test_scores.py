"""The monitor's name, and the table that ends a run."""

import pytest

from leanseg.engine.records.final_table import final_table
from leanseg.engine.records.scores import Monitor
from leanseg.errors import UserError

CLASSES = ("0", "12", "Traffic Light", "car", "Car", "dice")


@pytest.mark.parametrize(
    ("name", "of_class"),
    [
        *(("12", "12"), ("traffic  light", "Traffic Light"), ("Car", "Car")),
        *(("mIoU", None), ("dice", None), ("Dice", "dice")),
    ],
)
def test_a_monitor_is_found_by_name_and_again_by_the_recorded_one(name, of_class):
    monitor = Monitor.among(CLASSES, name)
    assert monitor.of_class == of_class and Monitor.among(CLASSES, monitor.name) == monitor


@pytest.mark.parametrize(
    ("name", "words"),
    [("CAR", "'car' or 'Car'"), ("trafic light", "'Traffic Light'"), ("5", "are 0, 12, Traffic")],
)
def test_a_wrong_or_ambiguous_monitor_is_refused(name, words):
    with pytest.raises(UserError, match=words):
        Monitor.among(CLASSES, name)


def summary(class_iou, **more):
    """With only the keys that the first release wrote."""
    costs = {"peak_bytes": 2**20, "activation_bytes": 2**19, "step_seconds": 0.5, "steps": 900}
    return {"bn": "inplace", "miou": 0.5, "class_iou": class_iou, "best_step": 800} | costs | more


def rows(text):
    return {" ".join(line.split()) for line in text.splitlines()}


def test_the_table_says_which_run_stopped_and_derives_an_old_baselines_dice():
    ours = summary({"a\n": 0.6, "b": None}, monitor="a\n", class_recall={"a\n": 0.9, "b": None})
    ours |= {"stopped_early": True, "steps": 300, "best_step": 100}
    ours |= {"planned_steps": 900, "without_gain": 2}
    shown = rows(final_table(ours | {"baseline": summary({"a\n": 0.2})}))
    assert shown > {
        r"a\n 60.0 75.0 - 90.0 20.0",
        "b - - - - -",
        "mean Dice 75.0 33.3 2.25",
        r"IoU of a\n 60.0 20.0 3.00",
        "steps trained 300 900",
        r"The run stopped early, after step 300 of 900: no gain in IoU of a\n for 2 validations.",
        "So these scores come from runs of different lengths.",
    }
    only_timed = rows(final_table(ours | {"baseline": summary(None, miou=None, steps=5)}))
    assert "steps trained 300 -" in only_timed and "different lengths" not in str(only_timed)


def test_many_classes_all_come_before_the_results():
    lines = final_table(summary({f"class {i}": 1.0 for i in range(150)})).splitlines()
    assert [line.split()[1] for line in lines[1:151]] == list(map(str, range(150)))
    assert lines[-1].startswith("mean Dice")
