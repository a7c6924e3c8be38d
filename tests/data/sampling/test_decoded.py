import numpy as np
import pytest

from leanseg.data.sampling import decoded
from leanseg.data.sampling.crops import TrainingCrops
from leanseg.data.sampling.decoded import DecodedCache
from tests.data.sources import blocks, in_memory


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    monkeypatch.setattr(decoded, "RESERVE", 0)


@pytest.fixture
def data_set():
    return in_memory([blocks(48, 64, seed) for seed in range(3)])


def test_each_image_is_decoded_once_and_gives_the_same_crops(data_set, tmp_path):
    crops = TrainingCrops(data_set, (32, 32), 0, scale=(0.5, 2))
    expected = [crops[k] for k in range(9)]
    data_set.train.reads = 0
    crops.source = DecodedCache(data_set.train, tmp_path)
    np.testing.assert_equal([crops[k] for k in range(9)], expected)
    assert data_set.train.reads == 3


def test_changed_and_cut_off_entries_are_made_again(data_set, tmp_path):
    source = data_set.train
    cache = DecodedCache(source, tmp_path)
    cache.load(0)
    entry = next(tmp_path.glob("*.image.npy"))
    entry.write_bytes(entry.read_bytes()[:1000])
    np.testing.assert_equal(cache.load(0), source.samples[0])
    source.samples[0] = (source.samples[0][0] + 1, source.samples[0][1])
    source.version = "retouched"
    np.testing.assert_equal(cache.load(0), source.samples[0])


def test_a_nearly_full_disk_is_left_alone(data_set, tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "RESERVE", 2**62)
    with pytest.warns(UserWarning, match="LEANSEG_CACHE"):
        sample = DecodedCache(data_set.train, tmp_path).load(1)
    np.testing.assert_equal(sample, data_set.train.samples[1])
    assert not list(tmp_path.iterdir())
