"""Label Studio's exports, with the forms that its editor, server and converter give them."""

import base64
import io

import numpy as np
import PIL.Image
import pytest

from tests.data.custom.exports import HEIGHT, WIDTH, assert_masks, photo, read, save, truth
from tests.data.custom.writers import brush

SIZE = {"original_width": WIDTH, "original_height": HEIGHT}


def cats(seed):
    return truth(seed) == 1


def stroke(seed):
    return {"format": "rle", "rle": brush(cats(seed))}


def bitmask(seed):
    picture, stream = np.zeros((HEIGHT, WIDTH, 4), np.uint8), io.BytesIO()
    picture[cats(seed), 3] = 255
    PIL.Image.fromarray(picture).save(stream, "PNG")
    return {"imageDataURL": f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"}


def export(root, values, short=False, url="/data/upload/1/{}.png", image="images/{}.png", **more):
    tasks = []
    for seed in range(4):
        save(root / image.format(seed), photo(seed))
        data = {"image": url.format(seed)}
        results = [{"id": "a", "value": value, **SIZE, **more} for value in values(seed)]
        tools = {f"tool{at}": [value | SIZE] for at, value in enumerate(values(seed))}
        tasks.append(
            data | tools if short else {"data": data, "annotations": [{"result": results}]}
        )
    save(root / "project.json", tasks)
    return read(root)


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("shape", [stroke, bitmask])
def test_a_region_under_its_tool_and_its_label_is_one(tmp_path, short, shape):
    report = export(tmp_path, lambda n: [shape(n) | {"labels": ["cat"]}, shape(n)], short)
    assert_masks(report, tmp_path, cats)


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ({"x": 20, "y": 20, "width": 0.3, "keypointlabels": ["cat"]}, ""),
        ({"x": 90, "y": 90, "width": 0.3}, ""),
        ({"x": 2, "y": 2, "width": 50, "height": 50, "rectanglelabels": ["cat"]}, ""),
        ({"x": 70, "y": 70, "width": 9, "height": 9, "rectanglelabels": ["cat"]}, "no outline"),
        ({"x": 2, "y": 2, "width": 50, "height": 50, "rectanglelabels": ["dog"]}, "no outline"),
        ({"x": 90, "y": 90, "width": 0.3, "keypointlabels": ["dog"]}, "key point"),
    ],
)
def test_prompts_are_passed_over_but_objects_do_not_vanish(tmp_path, short, prompt, words):
    report = export(tmp_path, lambda n: [prompt, stroke(n) | {"brushlabels": ["cat"]}], short)
    assert [words in error.message for error in report.errors] == [True] * 4 * bool(words)
    if words != "no outline":
        assert_masks(read(tmp_path, ignore=["dog"] * bool(words)), tmp_path, cats)


@pytest.mark.parametrize(
    ("url", "image"),
    [
        ("/storage-data/uploaded/?filepath=upload/7/0a1b2c3d-{}.png", "{}.png"),
        ("/storage-data/uploaded/?a=1&filepath=upload%2F7%2F0a1b2c3d-{}.png&b=2", "{}.png"),
        ("s3://bucket/R&D/{}.png?Signature=a.b&Expires=1", "{}.png"),
        ("/data/upload/7/0a1b2c3d-Scan_{}_copy.png", "Scan ({}) copy.png"),
        ("/data/upload/7/0a1b2c3d-%C3%A9t%C3%A9__{}.png", "e\u0301te\u0301 & {}.png"),
        ("/data/upload/a_{}_mLPkNFG.png", "a {}.png"),
    ],
)
def test_urls_and_cleaned_names(tmp_path, url, image):
    report = export(tmp_path, lambda n: [stroke(n) | {"labels": ["cat"]}], url=url, image=image)
    assert_masks(report, tmp_path, cats, image)


def test_a_turned_view_changes_nothing(tmp_path):
    report = export(tmp_path, lambda n: [stroke(n) | {"labels": ["cat"]}], image_rotation=90)
    assert_masks(report, tmp_path, cats)
