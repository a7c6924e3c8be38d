import json
import shutil

import numpy as np
import PIL.Image
import pytest
import tifffile

from leanseg.commands import check
from leanseg.config.load import load_config
from leanseg.data.custom import pairs
from leanseg.data.source import IMAGENET_MEAN
from leanseg.engine.datasets.opening import checked_data
from leanseg.errors import UserError
from tests.data.custom.exports import photo, read, save, truth, write_pairs


@pytest.fixture
def export(tmp_path):
    root = tmp_path / "my export é"
    write_pairs(root, "train/images/{}.png", "train/masks/{}.png", range(6))
    return write_pairs(root, "val/images/{}.png", "val/masks/{}.png", (6, 7))


def config(root, *more):
    out = root.parent / "out"
    return load_config(["data=custom", f"data.root={root}", "data.crop=32", f"out={out}", *more])


def written(root):
    return json.loads((root.parent / "out/check.json").read_text())


def tagged(path, pixels, tag):
    exif = PIL.Image.Exif()
    exif[274] = tag
    return save(path, pixels, exif=exif)


def test_a_clean_export(export, capsys):
    save(export / "classes.txt", "=1+1\n\x1b[2Jcat\n[b]dog\n")
    before = {path: path.stat().st_mtime_ns for path in export.rglob("*")}
    check.run(config(export))
    counts = np.bincount(np.ravel([truth(seed) for seed in range(8)])).tolist()
    report = written(export)
    assert (report["pairs"], report["problems"], report["ignored_pixels"]) == (8, [], 0)
    names = ["=1+1", "\x1b[2Jcat", "[b]dog"]
    assert report["classes"] == [
        {"name": n, "pixels": c} for n, c in zip(names, counts, strict=True)
    ]
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[2Jcat" in printed
    assert f"{(np.array([truth(6), truth(7)]) == 2).mean():.2%}" in printed
    sheet = np.array(PIL.Image.open(export.parent / "out/contact_sheet.png"))
    assert (sheet == (128, 0, 0)).all(axis=2).any()  # class 1, in the legend
    assert before == {path: path.stat().st_mtime_ns for path in export.rglob("*")}


def test_every_problem_is_listed_with_its_file(export):
    train = export / "train"
    (train / "masks/0.png").unlink()
    save(train / "masks/1.png", truth(1)[:20])
    (train / "images/2.png").write_bytes((train / "images/2.png").read_bytes()[:3000])
    save(train / "masks/3.png", truth(3) * 3)
    tagged(train / "images/4.png", photo(4), 3)
    shutil.copy(train / "images/5.png", export / "val/images/6.png")
    cfg = config(export, "data.classes=[sky,cat,dog,cow]")
    with pytest.raises(UserError, match=r"4 errors.*data\.skip_bad=true"):
        check.run(cfg)
    expected = [
        ("train/images/0.png", "no mask", True),
        ("train/masks/1.png", "64×20", True),
        ("train/images/2.png", "cut off", True),
        ("train/masks/3.png", "unknown value 6", True),
        ("train/images/4.png", "rotation tag", False),
        ("val/images/6.png", "same image is in train and val", False),
        ("", 'neither train nor val: "cow"', False),
    ]
    for problem, (name, words, error) in zip(written(export)["problems"], expected, strict=True):
        assert (problem["file"], problem["error"]) == (str(export / name), error)
        assert words in problem["message"]

    with pytest.raises(UserError, match=r"(?s)skip_bad.*1\.png"):
        checked_data(cfg.data, (32, 32))
    cfg.data.skip_bad = True
    data_set = checked_data(cfg.data, (32, 32))
    assert [data_set.train.name(n)[-5:] for n in range(len(data_set.train))] == ["4.png", "5.png"]
    assert sum(note.startswith("left out: ") for note in data_set.notes) == 4
    assert not any(note.startswith("error") for note in data_set.notes)
    check.run(cfg)


def test_a_stop_for_an_option_is_written_too(export):
    save(export / "classes.txt", "1,cat\n2,dog")
    with pytest.raises(UserError, match=r"data\.unlabelled"):
        check.run(config(export))
    assert written(export)["pairs"] == 8
    assert "data.unlabelled" in written(export)["problems"][0]["message"]


def test_a_report_is_written_when_every_pair_is_bad(tmp_path):
    root = write_pairs(tmp_path / "a", seeds=[0])
    save(root / "masks/0.png", "not a picture")
    with pytest.raises(UserError, match="Every pair in train is bad"):
        check.run(config(root, "data.skip_bad=true"))
    assert written(root)["pairs"] == 1


def test_training_reads_again_only_what_has_changed(export, monkeypatch):
    data = config(export).data
    checked_data(data, (32, 32))
    reads, real = [], pairs.open_raster
    monkeypatch.setattr(pairs, "open_raster", lambda *args: reads.append(args[0]) or real(*args))
    assert checked_data(data, (32, 32)).mean == IMAGENET_MEAN
    assert reads == []
    save(export / "train/masks/1.png", truth(9))
    checked_data(data, (32, 32))
    assert reads == [export / "train/images/1.png"]
    save(export / "train/masks/1.png", truth(9)[:5])
    with pytest.raises(UserError, match="1 error"):
        checked_data(data, (32, 32))


def test_an_unusable_cache_costs_only_time(export, monkeypatch):
    monkeypatch.setenv("LEANSEG_CACHE", str(save(export.parent / "a file", "")))
    assert len(checked_data(config(export).data, (32, 32)).train) == 6


def test_masks_drawn_before_rotation(export):
    tagged(export / "train/images/0.png", photo(0), 6)
    (error,) = read(export).errors
    assert "rotation tag" in error.message and "data.rotate_masks=true" in error.message
    report = read(export, rotate_masks=True)
    image, mask = report.data_set.train.load(0)
    assert report.problems == []
    assert (image == np.rot90(photo(0), -1)).all() and (mask == np.rot90(truth(0), -1)).all()


def test_a_picture_saved_again_is_seen_in_both_splits(export):
    scene = np.array(PIL.Image.fromarray(photo(0)[:4, :4]).resize((64, 48)))
    save(export / "train/images/0.png", scene)
    (export / "val/images/6.png").unlink()
    save(export / "val/images/6.jpg", scene, quality=95)
    (problem,) = read(export).problems
    assert problem.file.endswith("6.jpg") and "0.png in train" in problem.message


def test_deep_images_are_normalised_from_the_training_split(tmp_path):
    root = tmp_path / "a"
    images = [photo(seed, 5).astype(np.uint16) * (seed + 1) for seed in range(4)]
    for seed, split in enumerate(["train", "train", "train", "val"]):
        mask = save(root / f"{split}/{seed}_mask.png", truth(seed))
        tifffile.imwrite(mask.with_name(f"{seed}.tif"), images[seed], planarconfig="contig")
    write_pairs(root, "train/{}.png", "train/{}_mask.png", [8])
    cfg = config(root, "data.skip_bad=true")
    check.run(cfg)
    assert "most images have 5 bands" in written(root)["problems"][0]["message"]
    data_set = checked_data(cfg.data, (32, 32))
    np.testing.assert_allclose(data_set.mean, np.mean(images[:3], axis=(0, 1, 2)))
    np.testing.assert_allclose(data_set.std, np.std(images[:3], axis=(0, 1, 2)))
    cfg.data.std = [1, 2, 3, 4, 5]
    assert checked_data(cfg.data, (32, 32)).std == (1, 2, 3, 4, 5)


def test_a_built_in_data_set_is_checked_too(tmp_path):
    root = tmp_path / "camvid"
    write_pairs(root, "train/{}.png", "trainannot/{}.png")
    write_pairs(root, "val/{}.png", "valannot/{}.png", (4, 5))
    odd = save(root / "trainannot/2.png", truth(2) + 40)
    out = f"out={tmp_path / 'out'}"
    with pytest.raises(UserError, match="1 error"):
        check.run(load_config(["data=camvid", f"data.root={root}", "data.crop=32", out]))
    report = written(root)
    assert (report["pairs"], report["problems"][0]["file"]) == (6, str(odd))
    assert report["classes"][0]["name"] == "sky"


def test_nothing_goes_into_the_export_when_run_from_inside_it(export, monkeypatch):
    monkeypatch.chdir(export)
    check.run(load_config(["data=custom", "data.root=.", "data.crop=32"]))
    assert {path.name for path in export.iterdir()} == {"train", "val"}
