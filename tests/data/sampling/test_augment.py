import numpy as np
import pytest

from leanseg.data.sampling.augment import Augmentation, _library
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
        Augmentation([step], IMAGENET_MEAN, IMAGENET_STD).rehearse((32, 48))


@pytest.mark.filterwarnings("ignore")
def test_every_transform_that_needs_no_argument_can_be_named():
    library, built = _library(), 0
    for name, kind in vars(library).items():
        is_transform = isinstance(kind, type) and issubclass(kind, library.BasicTransform)
        if not is_transform or name.startswith(("Normalize", "ToTensor", "ToFloat", "FromFloat")):
            continue
        try:
            kind()
        except (TypeError, ValueError, NotImplementedError):
            continue
        Augmentation([{"name": name}], IMAGENET_MEAN, IMAGENET_STD)
        built += 1
    assert built > 80
