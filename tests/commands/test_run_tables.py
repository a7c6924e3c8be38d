"""A run keeps its pairs, splits and classes, whatever happens to the files afterwards."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import leanseg
from leanseg.errors import UserError
from tests.api.objects import CLASSES, pairs, seeded_net, small
from tests.commands.test_trained import save_model
from tests.commands.training import losses
from tests.data.sources import save

FORMATS = Path(__file__).parents[1] / "engine" / "formats"


def write(root, numbers, folder=""):
    for number in numbers:
        ((image, mask),) = pairs(1, number)
        save(root / folder / f"images/{number}.png", image)
        save(root / folder / f"masks/{number}.png", mask)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


def train(root, out, *more):
    words = small(out, "data=custom", f"data.root={root}", "train.steps=2", *more)
    return leanseg.train(words, network=seeded_net())


def resume(run, *more):
    return leanseg.train([f"resume={run}", *more], network=seeded_net())


def evaluate(run, *more, network=True):
    words = [f"weights={run}", "evaluate.worst=0", *more]
    return leanseg.evaluate(words, network=seeded_net() if network else None)


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def splits(run):
    return {Path(row["image"]).stem: row["split"] for row in rows(run / "tables/pairs.csv")}


def scored(run, folder="evaluation"):
    return {Path(row["name"]).stem for row in rows(run / folder / "images.csv")}


def held_out(run):
    return {name for name, split in splits(run).items() if split == "val"}


def move_into_subfolders(root):
    for kind in ("images", "masks"):
        (root / kind).rename(root / "moving")
        (root / kind).mkdir()
        (root / "moving").rename(root / kind / "batch1")


def swap_names(root):
    for kind in ("images", "masks"):
        files = sorted((root / kind).iterdir())
        contents = [file.read_bytes() for file in files]
        for file, content in zip(files, contents[::-1], strict=True):
            file.write_bytes(content)


def save_as_bitmaps(root):
    for file in list((root / "images").iterdir()):
        PIL.Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()


CHANGES = {
    "subfolders": move_into_subfolders,
    "names swapped": swap_names,
    "another format": save_as_bitmaps,
    "class table gone": lambda root: (root / "classes.txt").unlink(),
    "class table reordered": lambda root: (root / "classes.txt").write_text("blue\nred\ngreen"),
    "a second folder of masks": lambda root: shutil.copytree(root / "masks", root / "labels"),
    "a list of val": lambda root: (root / "val.txt").write_text("0\n1\n2"),
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run of four steps, left alone, and one that has made two of them."""
    home = tmp_path_factory.mktemp("first")
    write(home / "data", range(12))
    steady = (
        "optim.schedule=constant",
        "optim.lr=0.01",
        "train.recalibrate=0",
        "optim.warmup_steps=0",
    )
    train(home / "data", home / "whole", *steady, "train.steps=4")
    train(home / "data", home / "run", *steady)
    return home


@pytest.fixture
def home(first, tmp_path):
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace(str(first), str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long
def test_changed_files_change_neither_the_score_nor_the_samples(home, change):
    run, score = home / "run", json.loads((home / "run/summary.json").read_text())["miou"]
    CHANGES[change](home / "data")
    assert evaluate(run)["miou"] == score
    assert resume(run, "train.steps=4").summary["leaked_images"] == 0
    assert losses(run) == losses(home / "whole")


def test_moved_data_is_found_under_a_new_root_and_named_again(home):
    move_into_subfolders((home / "data").rename(home / "there"))
    for words in ([], ["data=custom"], ["data.val_share=0.3"]):
        assert evaluate(home / "run", *words, f"data.root={home}/there")["leaked_images"] == 0
        assert scored(home / "run") == held_out(home / "run")


def test_new_images_join_and_move_no_others(home):
    run, data, before = home / "run", home / "data", splits(home / "run")
    write(data, range(12, 40))
    for kind, name in ((k, n) for k in ("images", "masks") for n in before):
        flipped = np.array(PIL.Image.open(data / kind / f"{name}.png"))[:, ::-1]
        save(data / kind / f"flipped{name}.png", flipped)
    resume(run, "train.steps=3")
    after = splits(run)
    assert len(after) == 52 and before.items() <= after.items()
    assert all(after[f"flipped{name}"] == split for name, split in before.items())
    assert 2 < sum(after[str(number)] == "val" for number in range(12, 40)) < 12


def test_a_trained_image_that_goes_and_comes_back_is_never_val(home):
    run, data = home / "run", home / "data"
    trained = splits(run).keys() - held_out(run)
    for name in sorted(trained)[2:]:
        for kind in ("images", "masks"):
            (data / kind / f"{name}.png").unlink()
    resume(run, "train.steps=3")
    for number, name in enumerate(sorted(trained)[2:]):  # edited and renamed, so nothing knows it
        ((image, mask),) = pairs(1, int(name))
        save(data / f"images/new{number}.png", image // 2)
        save(data / f"masks/new{number}.png", mask)
    evaluate(run)
    assert scored(run) == held_out(home / "whole")


@pytest.mark.parametrize("root", ["data", "elsewhere"])
def test_images_that_are_saved_again_under_other_names_keep_their_splits(home, root):
    for number in range(12):
        ((image, mask),) = pairs(1, number)
        (home / f"data/images/{number}.png").unlink()
        save(home / f"data/images/{11 - number}.jpg", image)
        save(home / f"data/masks/{11 - number}.png", mask)
    (home / "data").rename(home / root)
    assert evaluate(home / "run", f"data.root={home / root}")["leaked_images"] == 0
    assert {str(11 - int(name)) for name in scored(home / "run")} == held_out(home / "run")


def test_what_the_first_weights_were_trained_on_counts_as_seen(home):
    trained = int(min(splits(home / "run").keys() - held_out(home / "run")))
    write(write(home / "more", [30, 31], "train"), [32, trained], "val")
    second = train(home / "more", home / "second", f"init={home}/run")
    assert second.summary["leaked_images"] == evaluate(second.folder)["leaked_images"] == 1


def test_one_image_keeps_its_areas_for_a_later_run(tmp_path):
    train(write(tmp_path / "data", [0]), tmp_path / "first")
    save(tmp_path / "data/masks/0.png", np.pad(np.eye(20), [(0, 20), (0, 28)], constant_values=255))
    train(tmp_path / "data", tmp_path / "second", f"data.splits_of={tmp_path}/first")
    first, second = (rows(tmp_path / run / "tables/pairs.csv") for run in ("first", "second"))
    assert [row["area"] for row in first] == [row["area"] for row in second] != ["", ""]


def test_a_users_own_folder_of_tables_is_left_alone(home):
    (home / "out/tables").mkdir(parents=True)
    (home / "out/tables/classes.csv").write_text("mine")
    with pytest.raises(UserError, match="already holds tables"):
        train(home / "data", home / "out")
    assert (home / "out/tables/classes.csv").read_text() == "mine"


def test_an_edited_mask_is_used_and_a_lost_one_is_named(home):
    run, name = home / "run", min(held_out(home / "run"))
    pixels = np.sum(evaluate(run)["confusion"])
    save(home / f"data/masks/{name}.png", np.ones((40, 48)))
    assert np.sum(evaluate(run)["confusion"]) == pixels + 3 * 48  # the strip that was ignored
    (home / f"data/masks/{name}.png").unlink()
    with pytest.raises(UserError, match=rf"masks/{name}\.png, are gone"):
        evaluate(run)


def test_labels_that_were_exported_with_other_ids_are_refused(home):
    for file in (home / "data/masks").iterdir():
        save(file, np.array([1, 2, 0, *range(3, 256)])[np.array(PIL.Image.open(file))])
    (home / "data/classes.txt").write_text("blue\nred\ngreen")
    with pytest.raises(UserError, match=r'now reads 0 as "blue".*"red"'):
        evaluate(home / "run")


def test_a_run_from_anothers_weights_keeps_its_splits(home):
    move_into_subfolders(home / "data")
    train(home / "data", home / "unrelated")
    assert splits(home / "unrelated") != splits(home / "run")
    for key in ("init", "baseline", "data.splits_of"):
        train(home / "data", home / key, f"{key}={home}/run")
        assert splits(home / key) == splits(home / "run")


def test_other_data_that_holds_a_trained_image_says_so_with_the_score(home, capsys):
    trained = min(splits(home / "run").keys() - held_out(home / "run"))
    write(home / "other", [50, 51, 52, int(trained)])
    report = evaluate(home / "run", "data=custom", f"data.root={home}/other", "evaluate.split=all")
    assert (report["images"], report["leaked_images"]) == (4, 1)
    assert "The score is too high" in capsys.readouterr().out
    assert "The score is too high" in (home / "run/evaluation/all/evaluation.html").read_text()


def test_a_users_leaking_split_is_reported_with_the_runs_score(tmp_path, capsys):
    write(write(tmp_path / "data", range(4), "train"), [3, 4], "val")
    run = train(tmp_path / "data", tmp_path / "run")
    assert run.summary["leaked_images"] == 1
    assert "The score is too high: val has 1 image" in capsys.readouterr().out
    assert "The score is too high" in (run.folder / "report.html").read_text()


def test_test_is_scored_apart_from_val(tmp_path, capsys):
    for split, numbers in (("train", range(3)), ("val", [3, 4]), ("test", [5, 6, 7])):
        write(tmp_path / "data", numbers, split)
    run = train(tmp_path / "data", tmp_path / "run").folder
    val = evaluate(run)
    for word in ("evaluate.split=test", "data.val=test", "data.val=test/"):
        capsys.readouterr()
        assert evaluate(run, word)["split"] == "test"
        assert "test: mIoU" in capsys.readouterr().out
        assert scored(run, "evaluation/test") == {"5", "6", "7"}
    assert json.loads((run / "evaluation/evaluation.json").read_text()) == val
    assert {row["split"] for row in rows(run / "evaluation/test/class_iou.csv")} == {"test"}
    assert "images of test" in (run / "evaluation/test/evaluation.html").read_text()
    with pytest.raises(UserError, match="holds the scores of val"):
        evaluate(run, "evaluate.split=test", f"out={run}/evaluation")
    assert evaluate(run, "evaluate.split=all")["images"] == 8


def test_data_without_a_test_split_is_refused(home):
    with pytest.raises(UserError, match="no labelled test split"):
        evaluate(home / "run", "evaluate.split=test")


def test_items_from_python_keep_their_splits_in_any_order(tmp_path):
    items, objects = pairs(10), {"network": seeded_net(), "classes": CLASSES}
    items += [(image[::-1], mask[::-1]) for image, mask in items]
    run = leanseg.train(small(tmp_path, "train.steps=1"), train_set=items, **objects)
    before = [row["split"] for row in rows(tmp_path / "tables/pairs.csv")]
    assert before[:10] == before[10:] and "val" in before
    words = [f"resume={tmp_path}"]
    assert leanseg.train(words, train_set=items[::-1], **objects).summary == run.summary


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_release_gets_its_tables(tmp_path, version, thin_resnet18):
    """Both releases held out 8 and 10 of these names. The table is now guessed to be cp1257."""
    data, run, names = (
        write(tmp_path / "data", range(12)),
        tmp_path / "run",
        ("fond", "forêt", "bâtiment"),
    )
    (data / "classes.txt").unlink()
    (data / "classes.csv").write_bytes("id;class\n0;fond\n1;forêt\n2;bâtiment\n".encode("cp1252"))
    save_model(run, names)
    config = (FORMATS / f"config-v{version}.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("ROOT", str(data)))
    assert evaluate(run, network=False)["classes"] == list(names)
    assert scored(run) == held_out(run) == {"8", "10"}
    move_into_subfolders(data)
    evaluate(run, network=False)
    assert scored(run) == {"8", "10"}


@pytest.mark.parametrize("change", ["subfolders", "added", "renamed"])
def test_an_older_run_finds_its_val_after_the_files_have_changed(home, change):
    run, val = home / "run", held_out(home / "run")
    shutil.rmtree(run / "tables")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("antialias: false", "bands: null"))
    with np.load(run / "best_validation.npz") as stored:  # it names images by their whole paths
        arrays = dict(stored)
    header = json.loads(arrays["header"].tobytes())
    for score in header["worst"] + header["best"]:
        score[0] = str(home / "data/images" / Path(score[0]).name)
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(run / "best_validation.npz", **arrays)
    if change == "renamed":  # nothing can then show which were held out
        for file in list((home / "data").glob("*/*.png")):
            file.rename(file.with_name(f"site_{file.name}"))
        with pytest.raises(UserError, match="Put the files back"):
            evaluate(run)
        return
    move_into_subfolders(home / "data") if change == "subfolders" else write(home / "data", [20])
    evaluate(run)
    assert scored(run) - {"20"} == val
