"""Cross-validation and ensembles: what each model trains on, and which of them scores an image."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import leanseg
from leanseg import processes
from leanseg.cli import main
from leanseg.errors import UserError
from tests.api import objects
from tests.commands.test_run_tables import held_out, rows, scored, splits, write
from tests.commands.training import small

pytestmark = pytest.mark.usefixtures("thin_resnet18")
LABELLED = {*map(str, range(9)), "copy"}
QUICK = ["model=deeplab", "train.steps=2", "train.recalibrate=0"]


@pytest.fixture(scope="module")
def work(tmp_path_factory, thin_resnet18):
    """A plain run, and the sweep that its page asks for, with three folds."""
    work = tmp_path_factory.mktemp("folds")
    for folder, numbers in (("train", range(7)), ("val", (7, 8)), ("test", (9, 10))):
        root = write(work / "data", numbers, folder)
    for kind in ("images", "masks"):
        shutil.copy(root / f"train/{kind}/0.png", root / f"train/{kind}/copy.png")
    assert main(["train", *small(root, work / "run", *QUICK)]) == 0
    page = (work / "run/report.html").read_text("utf-8")
    line = page.partition("Cross-validation")[2].partition('"command">')[2].partition("</pre>")[0]
    words = shlex.split(line)
    assert {"data.folds=5", "data.fold=0,1,2,3,4"} < set(words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "run_child", lambda command, _: main(command[4:]))
        assert main([*words[words.index("train") :], "data.folds=3", "data.fold=0,1,2"]) == 0
    return work


def runs(work):
    return [work / "run_folds" / str(fold) for fold in range(3)]


def evaluate(weights, *more):
    return leanseg.evaluate([f"weights={weights}", "evaluate.worst=2", *more])


def confusion(work, names, models_for):
    """Averages the models' probabilities, and counts with NumPy."""
    counts = np.zeros((256, 3), int)
    for name in names:
        (image,), (mask,) = (work.glob(f"data/*/{kind}/{name}.png") for kind in ("images", "masks"))
        mean = np.mean([model.probabilities(image) for model in models_for(name)], axis=0)
        np.add.at(counts, (np.array(PIL.Image.open(mask)), mean.argmax(0)), 1)
    return pytest.approx(counts[:3], abs=2)  # a tie may turn


def test_a_run_and_its_evaluation_give_one_interval_and_say_that_val_is_small(work, capsys):
    summary, found = json.loads((work / "run/summary.json").read_text()), evaluate(work / "run")
    low, high = summary["miou_interval"]
    assert low <= summary["miou"] <= high and summary["images"] == found["images"] == 2
    assert found["miou_interval"] == pytest.approx([low, high], abs=1e-3)
    assert main(["train", f"resume={work / 'run'}"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("come from 2 images") == printed.count("That is few") == 2
    assert f"{100 * low:.1f} to {100 * high:.1f}" in printed and "data.fold=0,1,2,3,4" in printed
    for page in ("report.html", "evaluation/evaluation.html"):
        assert "90% interval" in (work / "run" / page).read_text("utf-8")


def test_the_folds_partition_train_and_val_and_keep_copies_together(work):
    folds = list(map(held_out, runs(work)))
    assert set().union(*folds) == LABELLED and sorted(map(len, folds)) == [3, 3, 4]
    assert any({"0", "copy"} <= fold for fold in folds)
    for run, fold in zip(runs(work), folds, strict=True):
        expected = {name: "val" if name in fold else "train" for name in LABELLED}
        assert splits(run) == expected | {"9": "test", "10": "test"}
    assert evaluate(runs(work)[1])["leaked_images"] == 0 and scored(runs(work)[1]) == folds[1]


def test_the_sweeps_table_has_the_mean_and_the_spread(work):
    scores = [json.loads((run / "summary.json").read_text())["miou"] for run in runs(work)]
    table = {row["job"]: float(row["miou"]) for row in rows(work / "run_folds/sweep.csv")}
    assert [table["mean"], table["std"]] == pytest.approx([np.mean(scores), np.std(scores, ddof=1)])


def test_each_image_is_scored_by_the_fold_that_held_it_out_and_test_by_all(work):
    models, sweep = {run: leanseg.load(run) for run in runs(work)}, work / "run_folds"
    found = evaluate(sweep)
    assert (found["images"], found["groups"], found["leaked_images"]) == (10, 9, 0)
    fair = confusion(work, LABELLED, lambda n: [m for r, m in models.items() if n in held_out(r)])
    assert np.array(found["confusion"]) == fair
    assert "Most suspect labels" in (sweep / "evaluation/evaluation.html").read_text("utf-8")
    found = evaluate(sweep, "evaluate.split=test")
    assert np.array(found["confusion"]) == confusion(work, ("9", "10"), lambda _: models.values())


def test_an_image_that_every_model_trained_on_is_left_out_or_counted_as_a_leak(work, capsys):
    first, second, third = runs(work)
    assert evaluate(f"[{first},{second}]")["leaked_images"] == 0
    assert scored(first, "evaluation/ensemble") == LABELLED - held_out(third)
    assert f"every model trained on them: {len(held_out(third))} images" in capsys.readouterr().out
    other = ["data=custom", f"data.root={shutil.copytree(work / 'data', work / 'other')}"]
    found = evaluate(f"[{first},{second}]", *other, "evaluate.split=all")
    assert (found["images"], found["leaked_images"]) == (12, len(held_out(third)))
    assert "The score is too high" in capsys.readouterr().out


def test_an_ensemble_averages_networks_of_other_strides_and_scales(work, tmp_path):
    other = shutil.copytree(work / "data", tmp_path / "data"), tmp_path / "é 2024_01"
    assert main(["train", *small(*other, *QUICK, "model=deeplab_plus", "data.image_scale=2")]) == 0
    paths, image = [work / "run", other[1]], work / "data/test/images/9.png"
    mean = np.mean([leanseg.load(path).probabilities(image, flip=True) for path in paths], axis=0)
    model = leanseg.load(paths)
    np.testing.assert_allclose(model.probabilities(image, flip=True), mean, atol=1e-6)
    words = [f"weights={list(map(str, paths))}", f"input={image}", f"out={tmp_path / 'masks'}"]
    assert main(["predict", *words, "predict.flip=true"]) == 0
    assert (np.array(PIL.Image.open(tmp_path / "masks/9.png")) != mean.argmax(0)).sum() <= 2
    assert np.array_equal(model.predict(image), model.probabilities(image).argmax(0))


def test_named_groups_stay_in_one_fold(work, tmp_path):
    table = [
        (f"train/images/{n}.png", f"train/masks/{n}.png", f"patient {n // 3}") for n in range(7)
    ]
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([("image", "mask", "group"), *table])
    words = ["data=custom", f"data.root={work / 'data'}", f"data.pairs={tmp_path / 'pairs.csv'}"]
    folds = []
    for fold in range(3):
        leanseg.check([*words, "data.folds=3", f"data.fold={fold}", f"out={tmp_path / str(fold)}"])
        listed = rows(tmp_path / str(fold) / "pairs.csv")
        folds.append("".join(Path(row["image"]).stem for row in listed if row["split"] == "val"))
    assert sorted(folds) == ["012", "345", "6"]
    with pytest.raises(UserError, match=r"7 images in 3 groups.*Use data.folds=3"):
        leanseg.check([*words, "data.folds=4", f"out={tmp_path / 'more'}"])


@pytest.mark.long
def test_a_data_set_from_python_has_folds_too(tmp_path, capsys):
    items, net = objects.pairs(4), objects.seeded_net()
    words = objects.small(tmp_path / "run", "train.steps=1")
    leanseg.train(words, network=net, train_set=items[:3], val_set=items[3:])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "for k in" in line)
    line = line.strip().replace("network=...", "network=net").replace("set=...", "set=items")
    exec(line, {"leanseg": leanseg, "net": net, "items": items})
    found = leanseg.evaluate([f"weights={tmp_path / 'run_folds'}"], network=net, val_set=items)
    assert (found["images"], found["leaked_images"]) == (4, 0)
    assert [len(held_out(run)) for run in tmp_path.glob("run_folds/[0-9]")] == [1] * 4
    with pytest.raises(UserError, match="divides train_set"):
        leanseg.train([*words, "data.folds=2"], train_set=items, val_set=items)


def test_mistakes_are_named(work, tmp_path, capsys):
    def refusal(*words):
        assert main(list(words)) == 2
        return capsys.readouterr().err

    data = ["data=custom", f"data.root={work / 'data'}", f"out={tmp_path / 'out'}"]
    assert "data.fold=3 makes no sense" in refusal("train", *data, "data.folds=3", "data.fold=3")
    assert "data.folds=5" in refusal("train", *data, "data.fold=1")
    assert "would train on" in refusal("train", *data, "data.folds=3", "data.val=test")
    assert "cannot be exported" in refusal("export", f"weights={work / 'run_folds'}")
    assert "weights=[runs/a,runs/b]" in refusal("evaluate", "weights=[]")
    words = small(work / "data", tmp_path / "renamed", *QUICK, "data.classes=[a,b,c]")
    assert main(["train", *words]) == 0
    assert "has classes" in refusal("evaluate", f"weights=[{work / 'run'},{tmp_path / 'renamed'}]")
    (tmp_path / "renamed/summary.json").unlink()
    assert "has not finished" in refusal("evaluate", f"weights={tmp_path}")
