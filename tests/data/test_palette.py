import numpy as np
import PIL.Image

from leanseg.data.palette import default_colours, mistakes, overlay
from leanseg.data.source import IGNORE


def test_default_colours_are_vocs(real_data):
    with PIL.Image.open(
        real_data / "formats/voc/VOC2012/SegmentationClass/2007_000032.png"
    ) as file:
        assert list(np.ravel(default_colours(256))) == file.getpalette()


def test_an_overlay_tints_and_does_not_darken():
    image, mask = np.full((1, 256, 3), 100, np.uint8), np.arange(256, dtype=np.uint8)[None]
    [pixels] = overlay(image, mask, default_colours(21)).astype(int)
    assert (pixels[[0, IGNORE]] == 100).all() and (pixels.sum(1) >= 300).all()
    assert len(np.unique(pixels[:21], axis=0)) == 21
    assert pixels[1, 0] > 150 > 100 > pixels[1, 1] == pixels[1, 2]  # red


def test_mistakes_and_what_is_right_both_show_on_black():
    [[wrong, right]] = mistakes(
        np.zeros((1, 2, 3), np.uint8), np.uint8([[1, 1]]), np.uint8([[0, 1]])
    )
    assert wrong.tolist() == [255, 0, 0] and right.min() == right.max() > 100


def test_deep_images_are_stretched_for_viewing():
    image = np.linspace(-40, 3000, 200, dtype=np.float32).reshape(10, 10, 2)
    picture = overlay(image, np.full((10, 10), IGNORE, np.uint8), default_colours(2))
    assert (picture.shape, picture.min(), picture.max()) == ((10, 10, 3), 0, 255)
