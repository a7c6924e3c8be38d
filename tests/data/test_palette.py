import numpy as np
import PIL.Image

from leanseg.data.palette import default_colours, overlay
from leanseg.data.source import IGNORE


def test_default_colours_are_vocs(real_data):
    with PIL.Image.open(
        real_data / "formats/voc/VOC2012/SegmentationClass/2007_000032.png"
    ) as file:
        assert list(np.ravel(default_colours(256))) == file.getpalette()


def test_an_overlay_blends_labelled_pixels_only():
    picture = overlay(
        np.full((1, 2, 3), 100, np.uint8), np.uint8([[1, IGNORE]]), default_colours(2)
    )
    assert picture.tolist() == [[[114, 50, 50], [100, 100, 100]]]


def test_deep_images_are_stretched_for_viewing():
    image = np.linspace(-40, 3000, 200, dtype=np.float32).reshape(10, 10, 2)
    picture = overlay(image, np.full((10, 10), IGNORE, np.uint8), default_colours(2))
    assert (picture.shape, picture.min(), picture.max()) == ((10, 10, 3), 0, 255)
