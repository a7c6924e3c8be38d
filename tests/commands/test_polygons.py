"""The polygons of `leanseg predict`, as other readers draw them and as labels of a next round."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
from matplotlib.path import Path as Line
from pycocotools.coco import COCO
from rasterio import Affine, features, warp
from scipy import ndimage

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.run_tables import Earlier, RunTables
from leanseg.engine.inference import polygon_files
from tests.commands.test_measure import brightest_band, project  # noqa: F401
from tests.commands.test_predict_maps import predict
from tests.commands.test_trained import save_model
from tests.data.custom.exports import masks_by_name, photo, read, save, truth, write_pairs
from tests.data.custom.test_mixed import WRITERS, write_scenes
from tests.data.maps import PLACE, write_map
from tests.engine.inference.test_objects import random_mask, scipy_totals

pytestmark = pytest.mark.usefixtures("thin_resnet18", "brightest_band")
CLASSES = ("matrix", "pore-1", 'caf\u00e9 "]')  # none is a background by its name
FILES = {"labelme": "a.json", "coco": "annotations.json", "geojson": "a.geojson"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory, thin_resnet18):
    return save_model(tmp_path_factory.mktemp("model"), CLASSES)


def rings():
    """Rings within rings, each class in a hole of another, and a speck at the border."""
    radius = np.hypot(*(np.indices((150, 200)) - np.reshape([80, 90], (2, 1, 1))))
    mask = np.array([1, 2, 0, 1, 2, 1, 0], np.uint8)[(radius // 11).astype(int).clip(max=6)]
    mask[0, -1] = 2
    return mask


def picture_of(mask):
    return 200 * np.eye(3, dtype=np.uint8)[mask] + 20


def lowest_iou(found, mask):
    return min(np.mean((found == mask)[(found == i) | (mask == i)]) for i in np.unique(mask))


def by_labelme(document, classes=CLASSES):
    canvas = PIL.Image.new("L", (document["imageWidth"], document["imageHeight"]))
    for shape in document["shapes"]:
        label = 255 if shape["label"] == "__ignore__" else classes.index(shape["label"])
        PIL.ImageDraw.Draw(canvas).polygon([tuple(xy) for xy in shape["points"]], label, label)
    return np.array(canvas)


def save_in_a_tool(path):
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False), "utf-8")


def test_labelme_draws_the_mask_from_few_points(weights):
    save(Path("in/sub/a.png"), picture_of(rings()))
    assert predict(weights, "in", "out", "format=labelme") == 0
    document = json.loads(Path("out/sub/a.json").read_text())
    assert Path("out/sub", document["imagePath"]).samefile("in/sub/a.png")
    assert lowest_iou(by_labelme(document), rings()) >= 0.98
    edges = sum(np.count_nonzero(np.diff(rings(), axis=axis)) for axis in (0, 1))
    assert sum(len(shape["points"]) for shape in document["shapes"]) < edges / 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_draws_each_object_with_its_holes(weights):
    for name, mask in (("a", rings()), ("sub/b", rings() * 0)):
        save(Path(f"in/{name}.png"), picture_of(mask))
    assert predict(weights, "in", "out", "format=coco") == 0
    coco = COCO("out/annotations.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.png", "sub/b.png"]
    assert len(coco.anns) == sum(scipy_totals(rings())[1][1:])
    labels = {key: CLASSES.index(category["name"]) for key, category in coco.cats.items()}
    drawn = sum(coco.annToMask(one) * labels[one["category_id"]] for one in coco.anns.values())
    assert lowest_iou(drawn, rings()) >= 0.98
    assert sum(one["area"] for one in coco.anns.values()) == pytest.approx((drawn > 0).sum(), 0.01)
    assert predict(weights, "in/sub", "out", "format=coco") == 2  # it would lose a.png's


def test_a_maps_geojson_lies_on_the_map(weights):
    pyogrio = pytest.importorskip("pyogrio")
    write_map(Path("a.tif"), picture_of(rings()))
    assert predict(weights, "a.tif", "out", "format=geojson", "tile=64") == 0
    about = pyogrio.read_info("out/a.geojson")
    assert (about["crs"], list(about["fields"])) == ("EPSG:4326", ["class"])
    assert about["features"] == sum(scipy_totals(rings())[1])
    shapes = [
        (warp.transform_geom("EPSG:4326", PLACE["crs"], one["geometry"]), CLASSES.index(name))
        for one in json.loads(Path("out/a.geojson").read_text())["features"]
        for name in one["properties"].values()
    ]
    drawn = features.rasterize(shapes, rings().shape, transform=PLACE["transform"])
    assert lowest_iou(drawn, rings()) >= 0.98


def test_small_objects_are_exact_and_no_rings_meet():
    rng, classes = np.random.default_rng(0), ("background", "a", "b", "c")
    for _ in range(8):
        mask = random_mask(rng)[:20, :20]
        drawn = by_labelme(polygon_files.labelme(mask, classes, Path("a"), Path("b")), classes)
        assert (drawn == mask).mean() > 0.98
        found = polygon_files.geojson(mask, classes)["features"]
        ids = {name: label for label, name in enumerate(classes)} | {"__ignore__": 255}
        shapes = [(f["geometry"], ids[f["properties"]["classification"]["name"]]) for f in found]
        assert (features.rasterize(shapes, mask.shape) == mask).mean() > 0.99


def test_a_thin_arm_of_a_thick_object_does_not_cross_itself():
    for seed in range(4):
        mask = np.zeros((420, 300), np.uint8)
        mask[:300] = 1
        steps = np.random.default_rng(seed).integers(-1, 2, (120, 2))
        mask[np.arange(300, 420)[:, None], steps.cumsum(0) + np.array([70, 220])] = 1
        assert ndimage.label(mask, np.ones((3, 3)))[1] == 1
        (feature,) = polygon_files.geojson(mask, ("a", "b"))["features"]
        (ring,) = feature["geometry"]["coordinates"]
        for at in range(1, len(ring) - 3):
            assert not Line(ring[at : at + 2]).intersects_path(Line(ring[at + 2 :]), filled=False)


@pytest.mark.parametrize("kind", FILES)
def test_camvids_labels_come_back(real_data, kind):
    classes, root = tuple("abcdefghijk"), Path("d").absolute()
    mask = np.array(PIL.Image.open(min((real_data / "camvid/valannot").iterdir())))
    mask[mask == 11] = 255
    image, file = save(root / "a.png", picture_of(mask % 3)), root / FILES[kind]
    documents = {
        "labelme": lambda: polygon_files.labelme(mask, classes, image, file),
        "coco": lambda: polygon_files.coco([("a.png", mask)], classes),
        "geojson": lambda: polygon_files.geojson(mask, classes),
    }
    save(file, documents[kind]())
    report = check_export(root, Options(), all_val=True)
    assert report.data_set.classes == classes
    assert lowest_iou(masks_by_name(report, root)["a.png"], mask) >= 0.98


def older_masks(root):
    write_pairs(root)
    save(root / "classes.txt", "\n".join(CLASSES))
    return CLASSES


def older_polygons(root):
    """A layer from a GIS for each image, which has its classes in a property of another name."""
    for seed in range(4):
        save(root / f"images/{seed}.png", photo(seed))
        found = [
            {"type": "Feature", "geometry": shape, "properties": {"label": CLASSES[int(label)]}}
            for shape, label in features.shapes(truth(seed), truth(seed) > 0)
        ]
        save(root / f"labels/{seed}.geojson", {"type": "FeatureCollection", "features": found})
    return ("background", *CLASSES[1:])


@pytest.mark.parametrize("older", [older_masks, older_polygons])
@pytest.mark.parametrize("kind", FILES)
def test_polygons_are_labels_once_they_are_saved_again(kind, older):
    root = Path("d").absolute()
    weights = save_model(Path(), classes := older(root))
    save(root / "new/a.png", picture_of(rings()))
    first = read(root)
    first.data_set.tables.write(Path("run"))
    if kind != "coco":
        save(root / "new/b.png", picture_of(truth(9)))  # whose prediction nobody has looked at
    assert predict(weights, "d/new", "d/round_2", f"format={kind}") == 0
    assert masks_by_name(read(root), root).keys() == masks_by_name(first, root).keys()
    assert "new/a.png" in masks_by_name(read(root, masks=f"round_2/{FILES[kind]}"), root)

    save_in_a_tool(root / "round_2" / FILES[kind])
    entries = RunTables.read(Path("run")).pairs
    earlier = Earlier(entries, entries, Path("run"), binding=True)
    for report in (read(root), check_export(root, Options(), earlier=earlier)):
        assert report.errors == report.doubts == []
        ids = np.array([classes.index(name) for name in report.data_set.classes])
        masks = {name: ids[mask] for name, mask in masks_by_name(report, root).items()}
        assert len(masks) == 5 and (masks["images/2.png"] == truth(2)).all()
        assert lowest_iou(masks["new/a.png"], rings()) >= 0.98


@pytest.mark.thinned(1)
@pytest.mark.parametrize("older", WRITERS, ids=lambda write: write.__name__)
@pytest.mark.parametrize("kind", FILES)
def test_older_labels_may_have_any_format(kind, older):
    root = Path("d").absolute()
    write_scenes(root, older, range(5))
    before = read(root).data_set.classes
    save(root / "new/a.png", picture_of(truth(0)))
    if kind != "coco":
        save(root / "new/b.png", picture_of(truth(9)))
    assert predict(save_model(Path(), before), "d/new", "d/round_2", f"format={kind}") == 0
    assert len(masks_by_name(read(root), root)) == 5
    save_in_a_tool(root / "round_2" / FILES[kind])
    report = read(root)
    assert report.errors == report.doubts == [] and report.data_set.classes == before
    masks = masks_by_name(report, root)
    assert len(masks) == 6 and lowest_iou(masks["new/a.png"], truth(0)) >= 0.98


@pytest.mark.parametrize("kind", FILES)
def test_corrected_polygons_are_not_replaced(weights, kind, capsys):
    save(Path("a.png"), picture_of(truth(0)))
    assert [predict(weights, "a.png", "out", f"format={kind}") for _ in range(2)] == [0, 0]
    save_in_a_tool(path := Path("out", FILES[kind]))
    saved = path.read_bytes()
    assert predict(weights, "a.png", "out", f"format={kind}") == 2
    assert "was edited" in capsys.readouterr().err and path.read_bytes() == saved
    assert predict(weights, "a.png", "out", f"format={kind}", "overwrite=true") == 0
    assert path.read_bytes() != saved


def older_map_labels(root, name_of):
    """Tiles in a row, labelled in the GeoJSON files that `name_of` gives. The last two are new."""
    layers, height = {}, len(truth(0))
    for seed in range(6):
        transform = PLACE["transform"] @ Affine.translation(0, 2 * height * seed)
        write_map(root / f"images/tile_img{seed}.tif", picture_of(truth(seed)), transform=transform)
        if seed < 4:
            layers.setdefault(name_of(seed), []).extend(
                {"type": "Feature", "geometry": shape, "properties": {"label": CLASSES[int(label)]}}
                for shape, label in features.shapes(truth(seed), truth(seed) > 0, 4, transform)
            )
    for name, found in layers.items():
        crs = {"type": "name", "properties": {"name": PLACE["crs"]}}
        save(root / name, {"type": "FeatureCollection", "crs": crs, "features": found})


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((kind, "survey.geojson") for kind in FILES), ("geojson", "labels/houses_img{}.geojson")],
)
def test_older_labels_that_are_named_after_no_image_stay(kind, name):
    root = Path("d").absolute()
    older_map_labels(root, name.format)
    weights = save_model(Path(), classes := read(root).data_set.classes)
    order = np.array([classes.index(own) for own in ("background", *CLASSES[1:])])
    (root / "images/tile_img5.tif").unlink()
    assert predict(weights, "d/images/tile_img4.tif", "d/labels", f"format={kind}") == 0
    save_in_a_tool(root / "labels" / FILES[kind].replace("a.", "tile_img4."))
    report = read(root)
    assert report.errors == report.doubts == [] and report.data_set.classes == classes
    masks = masks_by_name(report, root)
    assert len(masks) == 5 and lowest_iou(masks["images/tile_img4.tif"], truth(4)) >= 0.98
    assert all((masks[f"images/tile_img{at}.tif"] == order[truth(at)]).all() for at in range(4))


def test_a_file_with_only_a_speck_is_read_back():
    root, mask = Path("d").absolute(), np.zeros((40, 50), np.uint8)
    mask[7, 9] = 1
    save(root / "a.png", picture_of(mask))
    save(root / "a.geojson", polygon_files.geojson(mask, ("background", "pore")))
    report = check_export(root, Options(), all_val=True)
    assert (masks_by_name(report, root)["a.png"] == mask).all()
