import pickle
import sys

import numpy as np
import pytest

from leanseg.data.sampling.augment import Augmentation
from leanseg.data.source import IGNORE, IMAGENET_MEAN, IMAGENET_STD
from leanseg.errors import UserError
from tests.data.sources import blocks


def apply(steps, image, mask, seed=0, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    return Augmentation(steps, mean, std)(image, mask, np.random.default_rng(seed))


def test_transforms_toss_their_own_coins():
    flips = [{"name": "HorizontalFlip"}, {"name": "VerticalFlip"}]
    assert len({apply(flips, *blocks(48, 48), seed)[1].tobytes() for seed in range(30)}) == 4


@pytest.mark.parametrize(
    "step",
    [
        {"name": "Rotate", "limit": [45, 45], "p": 1},
        {"name": "Affine", "scale": [0.5, 0.5], "p": 1},
        {"name": "OneOf", "p": 1, "transforms": [{"name": "Rotate", "limit": [30, 30]}]},
    ],
)
def test_new_borders_are_ignored_and_no_label_is_invented(step):
    image, mask = blocks(64, 64)
    _, turned = apply([step], image, mask * 10)
    assert turned[0, 0] == IGNORE
    assert set(np.unique(turned)) <= {*np.unique(mask * 10), IGNORE}


def test_resizing_does_not_shift_the_mask():
    mask = np.random.default_rng(0).integers(0, 8, (48, 48), np.uint8)
    there_and_back = [{"name": "Resize", "height": side, "width": side} for side in (16, 48)]
    _, result = apply(there_and_back, np.dstack([mask] * 3), mask)
    np.testing.assert_array_equal(result[1::3, 1::3], mask[1::3, 1::3])


@pytest.mark.parametrize("bands", [1, 2, 13])
def test_deep_images_keep_their_units(bands):
    image = np.random.default_rng(0).normal(-2000, 300, (16, 16, bands)).astype(np.float32)
    image[0, 0] = 30000
    mask, units = np.zeros((16, 16), np.uint8), {"mean": [-2000] * bands, "std": [300] * bands}
    neutral = {"name": "RandomBrightnessContrast", "brightness_limit": 0, "contrast_limit": 0}
    result, _ = apply(
        [{"name": "HorizontalFlip", "p": 1}, neutral | {"p": 1}], image, mask, **units
    )
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, image[:, ::-1], atol=0.01)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"name": "HorizontalFlop"}, "nearest is HorizontalFlip"),
        ({"name": "Rotate", "limits": 10}, "nearest is limit"),
        ({"name": "Rotate", "p": 7}, "Rotate refused"),
        ({"name": "Rotate", "mask_interpolation": 1}, "blend class ids"),
        ({"name": "RandomCrop"}, "RandomCrop refused"),
        ({"name": "RandomCrop", "height": 8, "width": 8}, "into 8×8×3"),
        ({"name": "RandomCrop", "height": 99, "width": 8}, "failed on a 32×48×3"),
        ({"name": "RandomRotate90"}, "into 48×32×3"),
        ({"name": "Normalize"}, "remove Normalize"),
        ("HorizontalFlip", "Write each as"),
    ],
)
def test_mistakes_are_named_before_training(step, message):
    with pytest.raises(UserError, match=message):
        Augmentation([step], IMAGENET_MEAN, IMAGENET_STD).dry_run((32, 48))


def transforms_that_need_no_argument():
    Augmentation([{"name": "NoOp"}], IMAGENET_MEAN, IMAGENET_STD)  # imports it, offline
    library = sys.modules["albumentations"]
    for name, kind in vars(library).items():
        is_transform = isinstance(kind, type) and issubclass(kind, library.BasicTransform)
        if not is_transform or name.startswith(("Normalize", "ToTensor", "ToFloat", "FromFloat")):
            continue
        try:
            kind()
        except (TypeError, ValueError, NotImplementedError):
            continue
        yield name


def labels_after(step):
    """Of a mask of 10s and 30s, whatever size the transform leaves it at."""
    image, mask = blocks(64, 64)
    mask = np.where(mask > 3, np.uint8(10), np.uint8(30))
    built = Augmentation([step], IMAGENET_MEAN, IMAGENET_STD)
    pipeline = pickle.loads(pickle.dumps(built)).pipeline  # as a loader worker gets it
    found = set()
    for seed in range(6):
        pipeline.set_random_seed(seed)
        found |= set(np.unique(pipeline(image=image, mask=mask)["mask"]).tolist())
    return found


@pytest.mark.filterwarnings("ignore")
def test_no_transform_with_its_defaults_invents_a_label():
    found, cannot_run = {}, set()
    for name in transforms_that_need_no_argument():
        Augmentation([{"name": name}], IMAGENET_MEAN, IMAGENET_STD)
        try:
            found[name] = labels_after({"name": name, "p": 1})
        except (KeyError, ValueError, NotImplementedError):  # it needs boxes, or other images
            cannot_run.add(name)
    assert len(found) > 80, cannot_run
    assert [name for name, labels in found.items() if labels - {10, 30, IGNORE}] == []


LARGER = {"height": 80, "width": 80, "pad_if_needed": True}
FILLING = {  # each with arguments that make it leave a gap
    "CenterCrop": LARGER,
    "Crop": {"x_max": 80, "y_max": 80, "pad_if_needed": True},
    "CropAndPad": {"px": 5},
    "ElasticTransform": {"alpha": 500, "sigma": 10},
    "FrequencyMasking": {},
    "GridElasticDeform": {"num_grid_xy": [4, 4], "magnitude": 20},
    "MaskDropout": {},
    "OpticalDistortion": {"distort_limit": [0.9, 0.9]},
    "Pad": {"padding": 4},
    "PadIfNeeded": {"min_height": 80, "min_width": 80},
    "Perspective": {"fit_output": True},
    "RandomCrop": LARGER,
    "SafeRotate": {},
    "TimeMasking": {},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILLING)
def test_gaps_are_ignored_however_deeply_a_transform_is_nested(name):
    step = {"name": name, "p": 1, **FILLING[name]}
    assert labels_after(step) - {10, 30} == {IGNORE}
    step = {"name": "OneOrOther", "first": step, "second": step}
    for group in ("OneOf", "SomeOf", "RandomOrder", "Sequential", "Compose"):
        step = {"name": group, "p": 1, "transforms": [step]}
    assert labels_after(step) - {10, 30} == {IGNORE}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["FrequencyMasking", "TimeMasking", "GridElasticDeform"])
def test_just_the_pixels_that_the_image_loses_are_ignored(name):
    mask = blocks(64, 64)[1] - 1  # with class 0, which must stay
    step = {"name": name, "p": 1, **FILLING[name]}
    if name == "GridElasticDeform":
        step["interpolation"] = 0
    for seed in range(6):
        image, labels = apply([step], np.dstack([mask + 1] * 3), mask, seed)
        np.testing.assert_array_equal(labels, np.where(image == 0, IGNORE, image - 1)[..., 0])


@pytest.mark.parametrize(
    "step",
    [
        {"name": "CoarseDropout"},
        {"name": "ConstrainedCoarseDropout", "mask_indices": [1, 2, 3]},
        {"name": "Erasing"},
        {"name": "GridDropout"},
        {"name": "Morphological", "operation": "dilation"},
        {"name": "Morphological", "operation": "erosion"},
        {"name": "PixelDropout"},
        {"name": "XYMasking", "num_masks_x": [2, 2], "mask_x_length": [5, 9]},
    ],
)
def test_labels_stay_where_only_the_image_is_spoilt(step):
    image, mask = blocks(64, 64)
    changed, labels = apply([step | {"p": 1}], image.copy(), mask.copy())
    assert (changed != image).any()
    np.testing.assert_array_equal(labels, mask)


@pytest.mark.parametrize(
    "step",
    [
        {"name": "Rotate", "fill_mask": 0},
        {"name": "CoarseDropout", "fill_mask": 0},
        {"name": "PixelDropout", "mask_drop_value": 0},
    ],
)
def test_a_fill_that_the_user_sets_is_kept(step):
    assert labels_after(step | {"p": 1}) == {0, 10, 30}
