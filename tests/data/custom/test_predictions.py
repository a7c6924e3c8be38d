"""A mask of `leanseg predict` is read by its classes, beside labels of any values."""

import numpy as np
import PIL.Image
import pytest
from PIL.PngImagePlugin import PngInfo

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.palette import default_colours
from leanseg.data.run_tables import Earlier, RunTables
from leanseg.engine.inference.geotiff import mask_file
from leanseg.engine.inference.predictions import write_mask, write_overlay
from leanseg.outputs import Outputs
from tests.data.custom.exports import (
    COLOURS,
    HEIGHT,
    WIDTH,
    assert_masks,
    assert_recalled,
    masks_by_name,
    photo,
    read,
    save,
    truth,
    write_pairs,
)

NAMES, PALETTE = ("soil", "crop", "water"), default_colours(3)
SHIFTED = "value,name\n1,soil\n2,crop\n3,water"
OLD = {"Software": "leanseg predict"}


def export(root, values=(1, 2, 3), table=SHIFTED):
    write_pairs(root, encode=lambda seed: np.array(values, np.uint8)[truth(seed)])
    if table:
        save(root / "classes.csv", table)
    return root


def corrected(
    root, ids, names=NAMES, colours=PALETTE, seed=4, folder="masks", edit=None, text=None
):
    """A prediction that an editor has turned into `ids`. It keeps the text, unless given one."""
    save(root / f"images/{seed}.png", photo(seed))
    write_mask(path := root / f"{folder}/{seed}.png", ids * 0, colours, names)
    with PIL.Image.open(path) as picture:
        kept = PngInfo()
        for key, value in (picture.text if text is None else text).items():
            kept.add_text(key, value)
        picture.load()
        picture.frombytes(ids.tobytes())
        save(path, edit(picture) if edit else picture, pnginfo=kept)
    return path


def label(report, root, seed=4):
    assert report.errors == []
    return masks_by_name(report, root)[f"images/{seed}.png"]


def resumed(root, run):
    entries = RunTables.read(run).pairs
    return check_export(root, Options(), earlier=Earlier(entries, entries, run, binding=True))


@pytest.mark.parametrize(
    ("values", "table"),
    [
        ((0, 255, 255), None),
        ((0, 128, 255), None),
        ((1, 2, 3), None),
        ((1, 2, 3), SHIFTED),
        ((0, 1, 2), "0,__ignore__\n1,crop\n2,water"),
        (COLOURS, None),
        (COLOURS, "name,r,g,b\nwater,30,200,60\nsoil,0,0,0\ncrop,200,30,30"),
    ],
)
def test_a_second_round_keeps_the_classes(tmp_path, values, table):
    root, run = export(tmp_path / "d", values, table), tmp_path / "run"
    first = read(root)
    first.data_set.tables.write(run)
    ids, model = label(first, root, 3), first.data_set
    corrected(root, ids, model.classes, model.colours)
    for report in (resumed(root, run), read(root, masks="masks"), read(root)):
        assert report.data_set.classes == model.classes and (label(report, root) == ids).all()
    pairs, classes, _ = map(str, report.tables.write(tmp_path / "check"))
    assert (label(read(root, pairs=pairs, classes=classes), root) == ids).all()


@pytest.mark.parametrize(
    "edit",
    [
        None,
        lambda picture: picture.convert("RGB"),
        lambda picture: picture.remap_palette([2, 0, 1]),
        np.array,
    ],
)
def test_another_models_order_and_another_editors_format(tmp_path, edit):
    corrected(export(tmp_path), 2 - truth(4), NAMES[::-1], folder="predictions", edit=edit)
    assert_masks(read(tmp_path), tmp_path, seeds=range(5))


def test_a_map_is_read_by_its_tags(tmp_path):
    names = ['wä"ter', "a<b &amp; c", "soil"]
    save(export(tmp_path) / "images/4.png", photo(4))
    with mask_file(tmp_path / "masks/4.tif", (HEIGHT, WIDTH), {}, names, PALETTE, Outputs()) as put:
        put((slice(0, HEIGHT), slice(0, WIDTH)), 2 - truth(4))
    report = read(tmp_path, masks="masks", classes=names[::-1], first_value=1)
    assert_masks(report, tmp_path, seeds=range(5))


@pytest.mark.parametrize(
    ("values", "table", "names"),
    [
        ((1, 2, 3), SHIFTED, ("1", "2", "3")),
        ((0, 255, 255), "0,sky\n255,cloud", ("background", "foreground")),
        ((0, 1, 2), None, NAMES),
    ],
)
def test_only_one_side_has_a_class_table(tmp_path, values, table, names):
    ids = truth(4).clip(max=len(names) - 1)
    corrected(export(tmp_path, values, table), ids, names, PALETTE[: len(names)])
    assert (label(read(tmp_path), tmp_path) == ids).all()


@pytest.mark.parametrize("ignore", ["soil", 1])
def test_an_ignored_class_stays_ignored_in_a_run(tmp_path, ignore):
    corrected(root := export(tmp_path / "d"), truth(4))
    report = read(root, ignore=[ignore])
    assert_masks(report, root, lambda seed: truth(seed) - np.uint8(1), seeds=range(5))
    assert_recalled(report, root, tmp_path / "run", {"ignore": [ignore]})


@pytest.mark.parametrize(
    ("made", "rows"),
    [
        ({"names": ("soil", "crop", "lake")}, ["predicted: lake,water"]),
        ({"text": OLD}, [f"predicted id: {at},{name}" for at, name in enumerate(NAMES)]),
        ({"text": {}}, [f"predicted id: {at},{name}" for at, name in enumerate(NAMES)]),
    ],
)
def test_what_names_cannot_settle_is_an_error_with_a_fix(tmp_path, made, rows):
    root, run = export(tmp_path / "d"), tmp_path / "run"
    read(root).data_set.tables.write(run)
    corrected(root, truth(4), **made)
    report = read(root, masks="masks")
    table = report.tables.write(tmp_path / "check")[1]
    for stopped, file in ((report, table), (resumed(root, run), run / "tables/classes.csv")):
        if made.get("text") == OLD and file != table:  # detection cannot tell that it is corrected
            continue
        (error,) = stopped.errors
        assert f'"{rows[0].partition(",")[0]},CLASS"' in error.message
        file.write_bytes(file.read_bytes() + "\n".join(rows).encode())
        options = {"masks": "masks", "classes": str(table)}
        fixed = read(root, **options) if file == table else resumed(root, run)
        assert_masks(fixed, root, seeds=range(5))
        assert_recalled(fixed, root, tmp_path / "next", options)


@pytest.mark.parametrize("text", [OLD, {}])
def test_a_mask_without_names_needs_values_that_are_ids(tmp_path, text):
    corrected(export(tmp_path, (0, 1, 2), None), truth(4), text=text)
    assert_masks(read(tmp_path, masks="masks"), tmp_path, seeds=range(5))
    corrected(tmp_path, truth(5) // 2, colours=PALETTE[:2], seed=5, text=text)
    (error,) = read(tmp_path, masks="masks").errors  # its model had other classes
    assert error.file.endswith("5.png")


def test_predictions_alone_bring_their_classes_or_follow_the_table(tmp_path):
    root = tmp_path / "d"
    for seed in range(4):
        corrected(root, truth(seed), seed=seed, text={} if seed == 3 else None)
    report = read(root)
    assert (report.data_set.classes, report.data_set.colours) == (NAMES, PALETTE)
    assert_masks(report, root)
    assert_recalled(report, root, tmp_path / "run", {})
    for folder in ("images", "masks"):
        (root / folder / "3.png").unlink()
    assert_masks(read(root, classes=NAMES[::-1]), root, lambda s: 2 - truth(s), seeds=range(3))


def test_masks_that_all_lost_their_names_do_not_shift_under_a_table(tmp_path):
    for seed in range(4):
        corrected(tmp_path, truth(seed) // 2, colours=PALETTE[:2], seed=seed, text={})
    assert len(read(tmp_path, classes=["__ignore__:0", "crop:1", "water:2"]).errors) == 4


def test_an_exports_own_palette_may_end_in_white(tmp_path):
    for seed in range(4):
        corrected(tmp_path, truth(seed) + 1, (), default_colours(4), seed, text={})
    save(tmp_path / "classes.csv", SHIFTED)
    corrected(tmp_path, truth(4))
    assert_masks(read(tmp_path), tmp_path, seeds=range(5))


def test_a_prediction_beside_a_mask_for_each_class(tmp_path):
    root = tmp_path / "d"
    for at, name in ((1, "crop"), (2, "water")):
        write_pairs(
            root,
            mask=f"masks/{name}/{{}}.png",
            encode=lambda s, at=at: np.uint8(255) * (truth(s) == at),
        )
    corrected(root, 2 - truth(4), ("water", "crop", "background"), folder="predictions")
    assert_masks(report := read(root), root, seeds=range(5))
    assert_recalled(report, root, tmp_path / "run", {})


def test_only_its_overlay_shows_that_a_mask_holds_ids(tmp_path):
    path = corrected(export(tmp_path), truth(4), folder="predictions", edit=np.array, text={})
    write_overlay(path.parent / "overlays/4.jpg", photo(4), truth(4), PALETTE)
    (error,) = read(tmp_path).errors
    assert "predicted id: 0" in error.message
    save(path, truth(4) + 1)  # 3 is no id
    assert_masks(read(tmp_path), tmp_path, seeds=range(5))


@pytest.mark.parametrize(
    ("count", "edit", "overlays"), [(1, np.array, False), (4, None, False), (4, np.array, True)]
)
def test_masks_that_lost_their_text_stay_labels(tmp_path, count, edit, overlays):
    for seed in range(4):
        lost = {"edit": edit, "text": {}} if seed >= 4 - count else {}
        corrected(tmp_path, truth(seed), seed=seed, folder="predictions", **lost)
        if overlays:
            path = tmp_path / f"predictions/overlays/{seed}.jpg"
            write_overlay(path, photo(seed), truth(seed), PALETTE)
    assert_masks(read(tmp_path), tmp_path)
