"""GeoJSON, GeoPackages and shapefiles, against GDAL's rasterisation of the whole grid."""

import json
import pickle
import re
import shlex
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import rasterio
from rasterio import Affine, warp
from rasterio.features import rasterize

from leanseg.config.load import load_config
from leanseg.data.custom.export import open_export
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.formats import vector_files
from leanseg.data.custom.options import Options
from leanseg.errors import UserError
from tests.data.custom.exports import (
    HEIGHT,
    WIDTH,
    assert_masks,
    assert_recalled,
    masks_by_name,
    names_in,
    photo,
    read,
    save,
    truth,
)
from tests.data.custom.test_shapes import CLASSES, boxes

UTM = "EPSG:32632"
TIF = "images/{}.tif"


def grid(seed):
    return Affine(2, 0, 400000 + 2 * WIDTH * seed, 0, -2, 5000000)


def write_map(path, seed, transform=None, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = np.atleast_3d(photo(seed) if pixels is None else pixels).transpose(2, 0, 1)
    size = {"count": len(planes), "height": HEIGHT, "width": WIDTH, "dtype": "uint8"}
    with rasterio.open(path, "w", "GTiff", transform=transform or grid(seed), crs=UTM, **size) as f:
        f.write(planes)


def moved(transform, point):
    return (np.reshape(transform, (3, 3)) @ (*point, 1))[:2].tolist()


def ring(box, transform=None):
    left, top, right, bottom = box
    points = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [moved(transform, point) for point in points] if transform else points


def feature(rings, properties, kind="Polygon"):
    geometry = {"type": kind, "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def pets(seed, properties=lambda name: {"class": name}, pixels=False):
    transform = None if pixels else grid(seed)
    named = zip(boxes(seed), CLASSES[1:], strict=True)
    return [feature([ring(box, transform)], properties(name)) for box, name in named]


def collection(features, crs=None, member=False):
    if crs:
        features = [
            f | {"geometry": warp.transform_geom(UTM, crs, f["geometry"])} for f in features
        ]
    named = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{crs}".replace("G:", "G::")}}
    return {"type": "FeatureCollection", "features": features} | ({"crs": named} if member else {})


def write_maps(root, name="labels/{}.geojson", features=pets, seeds=range(4)):
    for seed in seeds:
        write_map(root / TIF.format(seed), seed)
        if "{}" in name:
            save(root / name.format(seed), collection(features(seed)))
    if name and "{}" not in name:
        save(root / name, collection([f for seed in seeds for f in features(seed)], "EPSG:4326"))
    return root


def assert_tables_repeat(report, root, out, **options):
    pairs, classes, _ = map(str, report.tables.write(out))
    for given in ({"pairs": pairs}, {"classes": classes}, {"pairs": pairs, "classes": classes}):
        again = read(root, **options | given)
        assert again.tables.files["pairs"] == report.tables.files["pairs"]
        assert again.data_set.classes == report.data_set.classes
        np.testing.assert_equal(masks_by_name(again, root), masks_by_name(report, root))
    assert_recalled(report, root, out, options)


@pytest.mark.parametrize(
    "name", ["labels/{}.geojson", "images/{}_labels.json", "roofs.geojson", "labels/labels.json"]
)
def test_a_file_for_each_image_or_one_for_all(tmp_path, name):
    root = write_maps(tmp_path / "data", name)
    report = read(root)
    assert report.data_set.classes == CLASSES
    assert_masks(report, root, image=TIF)
    assert pickle.loads(pickle.dumps(report.data_set.val)).load(0)[1].any()
    assert_tables_repeat(report, root, tmp_path / "out")
    ignoring = read(root, unlabelled="ignore", ignore=["cat"])
    assert_masks(ignoring, root, lambda seed: np.where(truth(seed) == 2, 0, 255), TIF)


@pytest.mark.parametrize("seed", range(12))
def test_any_grid_and_any_window_give_gdals_pixels(tmp_path, seed):
    rng = np.random.default_rng(seed)
    turn = Affine.rotation(rng.choice([0, 90, rng.uniform(0, 360)]))
    across, down = rng.choice([-2, 0.5, 3], 2)
    transform = Affine(turn.a * across, turn.b * down, 4e5, turn.d * across, turn.e * down, 5e6)
    write_map(tmp_path / "a.tif", 0, transform)
    shapes = []
    for radius in (40, 20, 10, 5):  # the larger first, as they are painted
        angles = np.linspace(0, 2 * np.pi, 9)[:-1]
        star = np.c_[np.cos(angles), np.sin(angles)] * radius * rng.uniform(0.8, 1, (8, 1))
        centre = rng.uniform(0, 50, 2)
        rings = [
            [moved(transform, p) for p in np.add([*r, r[0]], centre)] for r in (star, star / 3)
        ]
        shapes.append(feature([rings], {"label": CLASSES[len(shapes) % 2 + 1]}, "MultiPolygon"))
    crs, member = [(None, False), (UTM, True), ("EPSG:4326", False), ("EPSG:3857", True)][seed % 4]
    save(tmp_path / "a.geojson", collection(shapes[::-1], crs, member))
    burnt = [(one["geometry"], CLASSES.index(one["properties"]["label"])) for one in shapes]
    expected = rasterize(burnt, (HEIGHT, WIDTH), transform=transform)
    (pair,) = open_export(Tree(tmp_path), Options()).pairs
    drawn = pair.labels.draw(HEIGHT, WIDTH, pair.image.path)
    for window in np.s_[:, :], np.s_[7:30, 11:12], np.s_[40:99, 33:]:
        np.testing.assert_array_equal(drawn[window], expected[window])


def test_a_huge_grid_takes_no_large_array(tmp_path):
    (pair,) = open_export(Tree(write_maps(tmp_path, seeds=[0])), Options()).pairs
    tracemalloc.start()
    corner = pair.labels.draw(40_000, 40_000, pair.image.path)[:HEIGHT, :WIDTH]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 and (corner == truth(0)).all()


def test_one_file_for_all_is_parsed_once(tmp_path, monkeypatch):
    calls, real = [], vector_files.read_json
    monkeypatch.setattr(vector_files, "read_json", lambda p, **k: calls.append(p) or real(p, **k))
    masks_by_name(read(write_maps(tmp_path, "all.geojson")), tmp_path)
    assert len(calls) == 1


@pytest.mark.parametrize("folders", [True, False])
def test_a_file_for_each_split(tmp_path, folders):
    for split, seeds in (("train", (0, 2, 4)), ("val", (1, 3))):
        save(tmp_path / f"{split}.geojson", collection([f for n in seeds for f in pets(n)]))
        for seed in seeds:
            write_map(tmp_path / (split if folders else "images") / f"{seed}.tif", seed)
    report = read(tmp_path)
    assert (report.errors, names_in(report, "val")) == ([], {"1", "3"})
    for name, mask in masks_by_name(report, tmp_path).items():
        np.testing.assert_array_equal(mask, truth(int(name[-5])))


def test_an_image_outside_the_extent_has_no_labels_and_one_inside_may_be_empty(tmp_path):
    write_maps(tmp_path, "all.geojson", lambda seed: pets(seed) * (seed not in (1, 4)), range(5))
    report = read(tmp_path)
    assert [error.file for error in report.errors] == [str(tmp_path / TIF.format(4))]
    assert not masks_by_name(report, tmp_path)[TIF.format(1)].any()
    rows = [f"{TIF.format(n)},{'none' if n == 4 else 'all.geojson'}" for n in range(5)]
    save(tmp_path / "mine.csv", "\n".join(["image,mask", *rows]))
    assert read(tmp_path, pairs="mine.csv").errors == []


def test_labels_that_miss_their_image_are_an_error(tmp_path):
    write_maps(tmp_path)
    save(tmp_path / "labels/0.geojson", collection(pets(9), "EPSG:4326"))
    save(tmp_path / "labels/1.geojson", collection(pets(9)))
    (tmp_path / TIF.format(2)).unlink()
    save(tmp_path / "images/2.png", photo(2))
    save(tmp_path / "labels/2.geojson", collection(pets(2), "EPSG:4326"))
    messages = [error.message for error in read(tmp_path).errors]
    assert ["does not overlap" in message for message in messages] == [True] * 3
    assert sum("no coordinates" in message for message in messages) == 1


def test_a_file_for_all_that_meets_no_image_stops(tmp_path):
    with pytest.raises(UserError, match="overlaps none"):
        read(write_maps(tmp_path, "all.geojson", lambda seed: pets(seed + 9)))


@pytest.mark.parametrize(
    ("properties", "field"),
    [
        (lambda name: {"id": 7, "species": name}, "species"),
        (lambda name: {"class": "pet", "label": name}, "Label"),
        (lambda name: {"tags": {"pet": name}}, "tags.pet"),
    ],
)
def test_without_one_obvious_property_they_are_listed(tmp_path, properties, field):
    write_maps(tmp_path, features=lambda seed: pets(seed, properties))
    for given in (None, "typo"):
        with pytest.raises(UserError, match=rf"label_field=none.*{field.lower()} \(cat, dog\)"):
            read(tmp_path, label_field=given)
    assert_masks(read(tmp_path, label_field=field), tmp_path, image=TIF)
    assert_masks(read(tmp_path, label_field="none"), tmp_path, lambda n: truth(n) > 0, TIF)


def test_features_without_properties_are_the_foreground(tmp_path):
    write_maps(tmp_path, features=lambda seed: pets(seed, lambda name: None) * (seed > 0))
    report = read(tmp_path)
    assert report.data_set.classes == ("background", "foreground")
    assert_masks(report, tmp_path, lambda seed: (truth(seed) > 0) * (seed > 0), TIF)


def test_a_class_table_names_numbers(tmp_path):
    codes = {"cat": 9.0, "dog": 10}
    root = write_maps(tmp_path / "a", features=lambda n: pets(n, lambda k: {"class": codes[k]}))
    assert read(root).data_set.classes == ("background", "9", "10")
    save(root / "classes.csv", "value,name\n9,cat\n10,dog")
    report = read(root)
    assert report.data_set.classes == CLASSES
    assert_masks(report, root, image=TIF)
    assert_tables_repeat(report, root, tmp_path / "out")
    assert 'unknown label "10"' in read(root, classes=["cat:9"]).errors[0].message


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("form", ["collection", "list", "old"])
def test_qupath(tmp_path, placed, form):
    def classified(*names):
        one = {"name": names[0]} if len(names) == 1 else {"names": names}
        if form == "old":
            return {"classification": {"name": ": ".join(names), "colorRGB": -1}, "isLocked": False}
        return {"objectType": "annotation", "classification": one | {"color": [9, 0, 0]}}

    root = tmp_path / "data"
    for seed in range(4):
        write_map(root / f"{seed}.tif", seed) if placed else save(root / f"{seed}.tif", photo(seed))
        features = [
            feature([ring((4, 4, 8, 8))], classified("Tumor", "Positive")),
            feature([ring((0, 0, 30, 30)), ring((20, 20, 25, 25))], classified("Stroma")),
            feature(
                [[ring((40, 0, 44, 4))], [ring((50, 0, 54, 4))]],
                classified("Ignore*"),
                "MultiPolygon",
            ),
            feature([ring((28, 0, 32, 4))], {"objectType": "annotation", "name": "later"}),
        ]
        content = [features if form != "collection" else collection(features), features[1], []]
        save(root / f"{seed}.json", content[max(0, seed - 1)])
    expected = np.zeros((4, HEIGHT, WIDTH), np.uint8)
    expected[:2, :4, 28:32] = expected[:2, :4, 40:44] = expected[:2, :4, 50:54] = 255
    expected[:3, :30, :30], expected[:, 20:25, 20:25], expected[:2, 4:8, 4:8] = 1, 0, 2
    report = read(root)
    assert report.data_set.classes == ("background", "Stroma", "Tumor: Positive")
    assert_masks(report, root, expected.__getitem__, "{}.tif")
    assert sum("areas are ignored" in problem.message for problem in report.problems) == 2
    assert_tables_repeat(report, root, tmp_path / "out")
    table = tmp_path / "out/classes.csv"
    save(table, re.sub(r'(\(unclassified\)",)"__ignore__"', r"\1later", table.read_text("utf-8")))
    assert "later" in read(root, classes=str(table)).data_set.classes


def test_points_and_lines(tmp_path):
    def with_line(name):
        line = feature(ring((0, 0, 9, 9), grid(0)), {"class": name}, "LineString")
        return lambda seed: [*pets(seed), line]

    report = read(write_maps(tmp_path, features=with_line("cat")))
    assert_masks(report, tmp_path, image=TIF)
    assert any("cover no area" in problem.message for problem in report.problems)
    with pytest.raises(UserError, match="Buffer them") as stop:
        read(write_maps(tmp_path, features=with_line("dirt road, old")))
    advice = shlex.split(re.search(r"pass (.*)\.$", str(stop.value))[1])
    ignore = load_config(["data=custom", *advice]).data.ignore
    assert_masks(read(tmp_path, ignore=ignore), tmp_path, image=TIF)


def test_two_files_for_one_image_are_a_doubt(tmp_path):
    for at, name in enumerate(CLASSES[1:]):
        write_maps(tmp_path, f"{name}.geojson", lambda n, at=at: [pets(n, lambda _: {})[at]])
    assert [error.confirm for error in read(tmp_path).errors] == ["pairs"]
    assert_masks(read(tmp_path, masks="cat.geojson"), tmp_path, lambda n: truth(n) == 1, TIF)
    rows = [f"{TIF.format(n)},{name}.geojson,{name}" for n in range(4) for name in CLASSES[1:]]
    save(tmp_path / "mine.csv", "\n".join(["image,mask,class", *rows]))
    assert_masks(read(tmp_path, pairs="mine.csv"), tmp_path, image=TIF)


@pytest.mark.parametrize("name", ["vectors/{}.geojson", "area.geojson", "area.json"])
@pytest.mark.parametrize("mask", ["png", "npy"])
def test_vector_files_beside_masks_are_not_used(tmp_path, name, mask):
    write_maps(tmp_path, name, lambda seed: pets(seed)[:1])
    write_map(tmp_path / "test/9.tif", 2)
    (tmp_path / "masks").mkdir()
    for seed in range(4):
        (np.save if mask == "npy" else save)(tmp_path / f"masks/{seed}.{mask}", truth(seed))
    assert_masks(read(tmp_path), tmp_path, image=TIF)
    assert read(tmp_path, layout="vector").data_set.classes == ("background", "cat")


@pytest.mark.parametrize(
    "content",
    [
        '{"type": "FeatureCollection", "features": [',
        {"type": "FeatureCollection", "features": [3]},
        {"type": "Polygon", "coordinates": [[[1, 2], [3], [4, 5]]]},
        {"type": "Polygon", "coordinates": [[[1, 2], [3, None], [4, 5]]]},
        {"type": "Topology"},
        collection([]) | {"crs": {"type": "link", "properties": {"href": "mine.wkt"}}},
        collection([]) | {"crs": {"type": "name", "properties": {"name": "EPSG:999999"}}},
    ],
)
def test_a_damaged_file_is_an_error(tmp_path, content):
    file = save(write_maps(tmp_path) / "labels/1.geojson", content)
    assert [error.file for error in read(tmp_path).errors] == [str(file)]


def write_layer(path, features, crs=UTM, **options):
    from pyogrio.raw import write

    shapes = []
    for one in features:
        points = warp.transform_geom(UTM, crs, one["geometry"])["coordinates"][0]
        head = struct.pack("<BIIBIII", 1, 6, 1, 1, 3, 1, len(points))
        shapes.append(head + np.array(points, "<f8").tobytes())
    column = np.array([one["properties"]["class"] for one in features], object)
    shapes = np.array(shapes, object)
    write(str(path), shapes, [column], ["class"], geometry_type="MultiPolygon", crs=crs, **options)


@pytest.mark.parametrize("suffix", ["shp", "gpkg"])
def test_geopackages_and_shapefiles(tmp_path, suffix, monkeypatch):
    pytest.importorskip("pyogrio")
    root, features = write_maps(tmp_path / "a", ""), [f for n in range(4) for f in pets(n)]
    write_layer(root / f"pets.{suffix}", features, "EPSG:4326")
    report = read(root)
    assert_masks(report, root, image=TIF)
    assert_tables_repeat(report, root, tmp_path / "out")
    save(root / f"pets.{suffix}", json.dumps(collection(features)))
    with pytest.raises(UserError, match=f"no .{suffix} file"):
        read(root)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    save(root / f"pets.{suffix}", "")
    with pytest.raises(UserError, match=r"pip install 'leanseg\[geo\]'"):
        read(root)


def test_a_shapefiles_sidecars_count(tmp_path):
    pytest.importorskip("pyogrio")
    write_layer(write_maps(tmp_path, "") / "pets.shp", [f for n in range(4) for f in pets(n)])
    before, table = read(tmp_path).pixels(), (tmp_path / "pets.dbf").read_bytes()
    (tmp_path / "pets.dbf").write_bytes(table.replace(b"cat", b"elk"))
    assert list(read(tmp_path).pixels()[:3]) == [before[0], before[2], before[1]]
    for suffix in ("dbf", "shx", "shp"):
        whole = (file := tmp_path / f"pets.{suffix}").read_bytes()
        file.write_bytes(whole[:-30])
        with pytest.raises(UserError, match="cannot be read"):
            read(tmp_path)
        file.write_bytes(whole)
    save(tmp_path / "pets.prj", rasterio.CRS.from_epsg(32633).to_wkt())
    with pytest.raises(UserError, match="overlaps none"):
        read(tmp_path)
    (tmp_path / "pets.dbf").unlink()
    with pytest.raises(UserError, match=r"\.dbf"):
        read(tmp_path)


def test_a_geopackage_of_several_layers_stops(tmp_path):
    pytest.importorskip("pyogrio")
    write_maps(tmp_path, "")
    for at, name in enumerate(CLASSES[1:]):
        features = [pets(n, lambda _: {"class": None})[at] for n in range(4)]
        write_layer(tmp_path / "pets.gpkg", features, layer=name)
    with pytest.raises(UserError, match="Save the labels' layer alone"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["shp", "gpkg"])
def test_a_layer_without_features_is_all_background(tmp_path, suffix):
    pytest.importorskip("pyogrio")
    write_maps(tmp_path, "")
    for seed in range(4):
        write_layer(tmp_path / f"images/{seed}.{suffix}", pets(seed) * (seed > 0))
    assert_masks(read(tmp_path), tmp_path, lambda seed: truth(seed) * (seed > 0), TIF)


def test_spacenets_names_and_a_second_folder_of_images(tmp_path):
    image = "RGB/RGB_AOI_2_Vegas_img{}.tif"
    for seed in range(4):
        write_map(tmp_path / image.format(seed), seed)
        write_map(tmp_path / f"PAN/PAN_AOI_2_Vegas_img{seed}.tif", seed)
        features = collection(pets(seed) * (seed > 0), "EPSG:4326")
        save(tmp_path / f"geojson/buildings/buildings_AOI_2_Vegas_img{seed}.geojson", features)
    with pytest.raises(UserError, match=r"data\.images=RGB"):
        read(tmp_path)
    assert_masks(read(tmp_path, images="RGB"), tmp_path, lambda n: truth(n) * (n > 0), image)


def test_many_files_that_are_named_after_no_image_stop(tmp_path):
    for number in range(40):
        save(tmp_path / f"part{number}x.geojson", collection(pets(number)))
    with pytest.raises(UserError, match="merge them into one"):
        read(write_maps(tmp_path, ""))


def test_labels_that_qgis_drew_on_a_plain_picture(tmp_path):
    for seed in range(4):
        save(tmp_path / f"images/{seed}.png", photo(seed))
        shapes = [feature([ring((0, -2, 9, 9), Affine.scale(1, -1))], {})]
        save(tmp_path / f"images/{seed}.geojson", collection(shapes))
    assert_masks(read(tmp_path), tmp_path, lambda _: np.indices((HEIGHT, WIDTH)).max(0) < 9)


def one_file(path, *rings):
    shapes = [{"type": "Polygon", "coordinates": [one]} for one in rings]
    features = [{"type": "Feature", "properties": {}, "geometry": shape} for shape in shapes]
    save(path, {"type": "FeatureCollection", "features": features})


def test_pixels_that_would_swallow_the_image_as_degrees_are_pixels(tmp_path):
    for seed in range(3):
        write_map(tmp_path / TIF.format(seed), seed)  # at 7.7° east, 45.1° north
        one_file(tmp_path / f"labels/{seed}.geojson", ring((2, 10, 30, 47)))
    assert read(tmp_path).as_json()["classes"][1]["pixels"] == 3 * 28 * 37


def test_one_file_that_misses_most_images_within_its_extent_is_doubted(tmp_path):
    for seed in range(6):
        write_map(tmp_path / TIF.format(seed), seed)
    one_file(tmp_path / "sites.geojson", *(ring((4, 4, 30, 30), grid(seed)) for seed in (0, 5)))
    (doubt,) = read(tmp_path).doubts
    assert "no polygon on 4 of the images" in doubt.message and doubt.confirm == "pairs"
