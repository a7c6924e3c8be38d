"""leanseg's own split keeps related images together, and a user's split has its leaks reported."""

import cv2
import numpy as np
import pytest

from tests.data.custom.exports import names_in, read, save


def ground(seed, height=64, width=64):
    """Texture at several scales, as in a photograph. Its bright parts are class 1."""
    rng = np.random.default_rng(seed)
    layers = (rng.normal(size=(height // n + 2, width // n + 2, 3)) for n in (3, 9, 27))
    image = sum(cv2.resize(one, (width, height), interpolation=cv2.INTER_CUBIC) for one in layers)
    return (128 + 25 * image).clip(1, 255).astype(np.uint8)


def write(root, name, image, suffix="png"):
    image = np.ascontiguousarray(image)
    save(root / f"images/{name}.{suffix}", image, quality=85)
    save(root / f"masks/{name}.png", (image[..., 0] > 128).astype(np.uint8))


def sources(report, split):
    return {name.split("_")[0] for name in names_in(report, split)}


COPIES = {
    "exact": lambda image: image,
    "flipped": np.fliplr,
    "turned": np.rot90,
    "transposed": lambda image: image.swapaxes(0, 1),
    "smaller": lambda image: cv2.resize(image, (60, 48), interpolation=cv2.INTER_AREA),
    "darker": lambda image: (image * 0.7).astype(np.uint8),
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_copies_stay_together(tmp_path, kind, suffix):
    for seed in range(15):
        write(tmp_path, f"{seed}_a", ground(seed, 64, 80))
        write(tmp_path, f"{seed}_b", COPIES[kind](ground(seed, 64, 80)), suffix)
    report = read(tmp_path)
    assert sources(report, "val") and not sources(report, "val") & sources(report, "train")
    assert report.problems == [] and len(report.data_set.train) + len(report.data_set.val) == 30


@pytest.mark.parametrize("pan", [0, 1, 20])
def test_frames_of_a_video_stay_together(tmp_path, pan):
    rng = np.random.default_rng(0)
    for video in range(5):
        for at in range(6):
            frame = ground(video, 96, 200)[:, at * pan : at * pan + 96]
            noisy = (frame + rng.normal(0, 3, frame.shape)).clip(0, 255).astype(np.uint8)
            write(tmp_path, f"{video}_{at}", noisy, "jpg")
    report = read(tmp_path)
    assert (len(sources(report, "val")), len(sources(report, "train"))) == (1, 4)


@pytest.mark.parametrize(("step", "suffix"), [(48, "png"), (72, "png"), (64, "jpg")])
def test_no_pixel_of_overlapping_tiles_is_in_both_splits(tmp_path, step, suffix):
    scene = ground(0, 96 + 4 * step, 96 + 5 * step)
    corners = [(y * step, x * step) for y in range(5) for x in range(6)]
    corners = np.random.default_rng(0).permutation(corners)  # so that names say nothing
    for number, (y, x) in enumerate(corners):
        write(tmp_path, number, scene[y : y + 96, x : x + 96], suffix)
    report = read(tmp_path)
    covered = {split: np.zeros(scene.shape[:2], bool) for split in ("train", "val")}
    for split, pixels in covered.items():
        for y, x in corners[[int(name) for name in names_in(report, split)]]:
            pixels[y : y + 96, x : x + 96] = True
    assert not (covered["train"] & covered["val"]).any()
    assert len(report.data_set.val) == 6 and len(report.data_set.train) >= 16
    left_out = [row for row in report.tables.files["unused"][1:] if "left out" in row[2]]
    assert len(left_out) == 24 - len(report.data_set.train) and report.pairs == 30


def test_tiles_that_only_touch_are_all_used(tmp_path):
    scene = ground(0, 256, 320)
    for y, x in np.ndindex(4, 5):
        write(tmp_path, f"{y}_{x}", scene[64 * y : 64 * y + 64, 64 * x : 64 * x + 64])
    report = read(tmp_path)
    assert len(report.data_set.train) + len(report.data_set.val) == 20 and report.problems == []


def test_a_blank_tile_is_placed_by_its_name(tmp_path):
    scene = ground(0, 256, 256)
    scene[64:160, 128:224] = 30
    for y, x in np.ndindex(7, 7):
        write(tmp_path, f"{32 * y}_{32 * x}", scene[32 * y : 32 * y + 64, 32 * x : 32 * x + 64])
    report = read(tmp_path)
    train, val = (
        np.array([name.split("_") for name in names_in(report, split)], int)
        for split in ("train", "val")
    )
    assert np.abs(train[:, None] - val).max(axis=2).min() == 64


def test_one_image_is_divided_by_area(tmp_path):
    image = ground(0, 100, 200)
    write(tmp_path / "data", "map", image)
    report = read(tmp_path / "data")
    train, val = report.data_set.train.load(0)[0], report.data_set.val.load(0)[0]
    assert (train.size, val.size) == (0.8 * image.size, 0.2 * image.size) and not report.problems
    axis = int(train.shape[1] != 200)
    assert any(np.array_equal(np.concatenate(p, axis), image) for p in ([train, val], [val, train]))
    assert report.pixels().sum() == 100 * 200
    pairs, *_ = report.tables.write(tmp_path)
    again = read(tmp_path / "data", pairs=str(pairs))
    np.testing.assert_array_equal(again.data_set.val.load(0)[0], val)


def test_the_held_out_area_has_labels_of_each_class(tmp_path):
    mask = np.full((100, 200), 255, np.uint8)
    mask[:50, :100], mask[:50, 100:120] = 0, 1
    save(tmp_path / "images/map.png", ground(0, 100, 200))
    save(tmp_path / "masks/map.png", mask)
    counts = read(tmp_path).splits["val"].pixels()
    assert counts[:2].tolist() == [1000, 200]


def test_a_users_split_is_kept_and_its_leaks_are_counted(tmp_path):
    scene = ground(9, 96, 160)
    for seed in range(4):
        write(tmp_path / "train", seed, ground(seed, 96, 96))
    write(tmp_path / "train", "left", scene[:, :96])
    write(tmp_path / "val", "right", scene[:, 64:])
    write(tmp_path / "val", "turned", np.rot90(ground(0, 96, 96)))
    write(tmp_path / "val", "fresh", ground(5, 96, 96))
    write(tmp_path / "test", "same", ground(1, 96, 96))
    report = read(tmp_path)
    assert names_in(report, "val") == {"right", "turned", "fresh"}
    assert report.data_set.leaks == {"val": 2, "test": 1}
    said = {problem.file.rpartition("/")[2]: problem.message for problem in report.problems}
    assert (
        said.keys() == {"right.png", "turned.png", "same.png"} and "left.png" in said["right.png"]
    )


def test_a_shared_logo_relates_nothing(tmp_path):
    for seed in range(12):
        image = ground(seed, 96, 96)
        image[70:, :40] = ground(99, 26, 40)
        write(tmp_path / ("val" if seed < 4 else "train"), seed, image)
    assert read(tmp_path).problems == []


@pytest.mark.parametrize("noise", [0, 3, 20])
def test_one_kind_of_object_on_a_plain_ground_is_no_overlap(tmp_path, noise):
    rng = np.random.default_rng(0)
    for number, cell in enumerate(rng.permutation(36)[:24]):
        image, (top, left) = (
            rng.normal(60, noise, (128, 128, 3)),
            7 + 16 * np.array(divmod(cell, 6)),
        )
        image[top : top + 30, left + 3 : left + 23] += 140
        write(tmp_path, number, image.clip(0, 255).astype(np.uint8))
    report = read(tmp_path)
    assert len(report.data_set.train) + len(report.data_set.val) == 24 and report.problems == []


@pytest.mark.parametrize("small", [128, 64])
def test_tiles_of_two_sizes_stay_together(tmp_path, small):
    for seed in range(5):
        scene = ground(seed, 256, 256)
        write(tmp_path, f"{seed}_whole", scene)
        for y, x in np.ndindex(2, 2):
            write(tmp_path, f"{seed}_{y}{x}", scene[128 * y :, 128 * x :][:small, :small])
    report = read(tmp_path)
    assert (len(sources(report, "val")), len(sources(report, "train"))) == (1, 4)


def test_images_that_cannot_be_kept_apart_are_divided_and_reported(tmp_path):
    for number in range(5):
        write(tmp_path, number, ground(0))
    data_set = read(tmp_path).data_set
    assert (len(data_set.train), len(data_set.val), data_set.leaks["val"]) == (4, 1, 1)


@pytest.mark.parametrize("name", ["alloy", "cracks", "forest", "retina"])
def test_real_sets_of_unrelated_images_get_no_false_alarm(real_data, name):
    if not (root := real_data / "small" / name).is_dir():
        pytest.skip(f"needs {root}")
    assert read(root).data_set.leaks["val"] == 0
