import numpy as np

from leanseg.data.palette import shrunk
from leanseg.data.sheets import legend_of, titled_sheet

COLOURS = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]


def rows_with(sheet, colour):
    return np.flatnonzero((np.asarray(sheet) == colour).all(2).any(1))


def test_titles_stand_over_the_pictures_and_the_shown_classes_below():
    legend = legend_of([np.uint8([[2, 255]]), np.uint8([[0]])], ["$a", "b", "道" * 300], COLOURS)
    assert [text[:4] for text, _ in legend] == ["0 $a", "2 道道", "igno"]
    rows = [[np.full((*size, 3), (9, 99, 9), np.uint8)] * 2 for size in ((20, 300), (50, 10))]
    sheet, other = (titled_sheet(["image", title], rows, legend) for title in ("label", "other"))
    pictures = rows_with(sheet, (9, 99, 9))
    assert len(pictures) == 70 and not len(rows_with(sheet, COLOURS[1]))
    assert min(rows_with(sheet, COLOURS[0])[0], rows_with(sheet, COLOURS[2])[0]) > pictures[-1]
    down, across = np.nonzero((np.asarray(sheet) != np.asarray(other)).any(2))
    assert down.max() < pictures[0] and across.min() > 300


def test_a_shrunk_mask_stays_on_its_image_and_gains_no_class():
    mask = np.zeros((2000, 4000), np.uint8)
    mask[:, 1000:] = 200
    picture, small = shrunk(mask[::4, ::4, None], mask)  # as with data.image_scale
    assert picture.shape == (192, 384, 3) and set(np.unique(small)) == {0, 200}
    assert (small[:, :95] == 0).all() and (picture[..., 0] == small).mean() > 0.99
