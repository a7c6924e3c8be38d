import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from leanseg.data.sampling.crops import TrainingCrops, images_by_class
from leanseg.data.source import IGNORE
from tests.data.sources import blocks, in_memory

FLIP = {"name": "HorizontalFlip", "p": 0.5}


def crops_of(seed=0, **options):
    data_set = in_memory([blocks(64, 96, number) for number in range(7)])
    options.setdefault("augment", [FLIP, {"name": "GaussNoise", "p": 1}])
    return TrainingCrops(data_set, (32, 48), seed, scale=(0.4, 2), **options)


def as_bytes(sample):
    return tuple(np.asarray(part).tobytes() for part in sample)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_a_sample_depends_only_on_the_seed_and_its_number():
    crops = crops_of(class_uniform=0.5, max_class_share=0.5)
    forwards = [as_bytes(crops[k]) for k in range(21)]
    copy = pickle.loads(pickle.dumps(crops))
    assert [as_bytes(copy[k]) for k in reversed(range(21))] == forwards[::-1]
    loader = DataLoader(crops, batch_size=None, sampler=range(21), num_workers=2)
    assert [as_bytes(sample) for sample in loader] == forwards
    other = crops_of(seed=1, class_uniform=0.5, max_class_share=0.5)
    assert len({*forwards, *(as_bytes(other[k]) for k in range(21))}) == 42


def test_each_epoch_is_a_new_shuffle_of_every_image():
    crops = crops_of(augment=[])
    epochs = [tuple(crops[7 * epoch + place][2] for place in range(7)) for epoch in (0, 1, 10**9)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_labels_stay_on_their_pixels():
    crops = crops_of(augment=[FLIP])
    for k in range(50):
        image, mask, _ = crops[k]
        assert (image.shape, mask.shape, mask.dtype) == ((32, 48, 3), (32, 48), np.uint8)
        assert image.flags.c_contiguous and mask.flags.c_contiguous
        agree = (image[..., 0] == mask * 30)[mask != IGNORE]  # all but the blended edges
        assert agree.mean() > 0.7


def test_a_crop_is_not_a_view_of_the_source():
    image, mask = blocks(32, 32)
    pixels, labels, _ = TrainingCrops(in_memory([(image, mask)]), (32, 32), 0)[0]
    assert not np.shares_memory(pixels, image) and not np.shares_memory(labels, mask)


def rare_pixel_set():
    masks = [np.zeros((200, 200), np.uint8) for _ in range(10)]
    masks[3][190, 7] = 5
    masks[4][:] = IGNORE
    return in_memory([(np.zeros((200, 200, 3), np.uint8), mask) for mask in masks])


@pytest.mark.parametrize(("share", "expected"), [(0, 0), (0.5, 0.25), (1, 0.5)])
def test_class_uniform_sampling_finds_one_pixel_in_400000(share, expected):
    crops = TrainingCrops(rare_pixel_set(), (16, 16), 0, class_uniform=share)
    found = np.mean([(crops[k][1] == 5).any() for k in range(400)])
    assert found == pytest.approx(expected, abs=0.07)


def test_no_class_dominates_a_crop_where_that_can_be_helped():
    mask = np.zeros((16, 48), np.uint8)
    mask[:, 24:] = 1
    data_set = in_memory([(np.dstack([mask] * 3), mask)])

    def balanced(limit):
        crops = TrainingCrops(data_set, (16, 16), 0, max_class_share=limit)
        return np.mean([0.25 <= crops[k][1].mean() <= 0.75 for k in range(100)])

    assert balanced(1) < 0.4 and balanced(0.75) > 0.9


def test_the_class_index_is_cached_until_a_mask_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path))
    source = rare_pixel_set().train

    def index():
        return {label: list(images) for label, images in images_by_class(source).items()}

    assert index() == index() == {0: [0, 1, 2, 3, 5, 6, 7, 8, 9], 5: [3]}
    assert source.reads == 10
    next(tmp_path.glob("*/*.pickle")).write_bytes(b"damaged")
    assert index()[5] == [3]
    source.samples[0][1][0, 0] = 254
    assert index()[254] == [0]


def test_the_class_index_needs_no_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / "file"))
    assert list(images_by_class(rare_pixel_set().train)) == [0, 5]
