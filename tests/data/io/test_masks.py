import numpy as np
import pytest
import tifffile

from leanseg.data.io.masks import read_mask
from leanseg.errors import UserError
from tests.data.custom.exports import COLOURS, palette_picture, save, truth


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_a_palette_file_keeps_its_indices_and_colours(tmp_path, suffix):
    raw = read_mask(save(tmp_path / f"a.{suffix}", palette_picture(truth(0), COLOURS)))
    np.testing.assert_array_equal(raw.values, truth(0))
    np.testing.assert_array_equal(raw.palette[:3], COLOURS)


@pytest.mark.parametrize(
    ("name", "lossless"), [("a.jpg", False), ("a.webp", False), ("a.webp", True)]
)
def test_lossy_files_are_known(tmp_path, name, lossless):
    assert read_mask(save(tmp_path / name, truth(0), lossless=lossless)).lossy != lossless


def test_nan_is_no_data_and_fractions_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, np.nan, 2]], np.float32))
    assert read_mask(tmp_path / "a.tif").values.tolist() == [[0, -1, 2]]
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 0.5]], np.float32))
    with pytest.raises(UserError, match="fractions"):
        read_mask(tmp_path / "a.tif")
