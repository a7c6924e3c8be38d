"""Small exports, written as tools write them."""

import json
from pathlib import Path

import numpy as np
import PIL.Image

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.run_tables import Earlier, RunTables
from leanseg.errors import UserError

HEIGHT, WIDTH = 48, 64
COLOURS = np.array([(0, 0, 0), (200, 30, 30), (30, 200, 60)], np.uint8)


def photo(seed, bands=3):
    return np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, bands), np.uint8)


def truth(seed):
    """Classes 0, 1 and 2, in another place for each seed."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[4 : 20 + seed, 3:30] = 1
    mask[30:44, 34 + seed : 60] = 2
    return mask


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = PIL.Image.fromarray(content)
    if isinstance(content, PIL.Image.Image):
        content.save(path, **options)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def palette_picture(indices, colours):
    picture = PIL.Image.fromarray(indices)
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


def write_pairs(root, image="images/{}.png", mask="masks/{}.png", seeds=range(4), encode=truth):
    for seed in seeds:
        save(root / image.format(seed), photo(seed))
        save(root / mask.format(seed), encode(seed))
    return root


def read(root, **options):
    return check_export(root, Options(**options))


def why_it_stops(root, **options):
    """The message of a reader's stop, or those of the doubts."""
    try:
        return " ".join(doubt.message for doubt in read(root, **options).doubts)
    except UserError as stop:
        return str(stop)


def masks_by_name(report, root):
    """Every good pair's mask, by its image's path below the root."""
    return {
        split.source.name(index)[len(str(root)) + 1 :].replace("\\", "/"): split.source.load(index)[
            1
        ]
        for split in report.splits.values()
        for index in split.good
    }


def names_in(report, split):
    source = report.splits[split].source
    return {Path(source.name(index)).stem for index in range(len(source))}


def assert_masks(report, root, expected=truth, image="images/{}.png", seeds=range(4)):
    assert report.errors == []
    masks = masks_by_name(report, root)
    assert masks.keys() == {image.format(seed) for seed in seeds}
    for seed in seeds:
        np.testing.assert_array_equal(masks[image.format(seed)], expected(seed))


def assert_recalled(report, root, run, options):
    """A run's stored tables give the same samples in the same order, and the same tables again."""
    report.data_set.tables.write(run)
    entries = RunTables.read(run).pairs
    earlier = Earlier(entries, entries, run, binding=True)
    first, again = report.data_set, check_export(root, Options(**options), earlier=earlier).data_set
    assert (again.classes, again.colours) == (first.classes, first.colours)
    assert again.tables == first.tables
    for old, new in ((first.train, again.train), (first.val, again.val)):
        assert len(old) == len(new)
        for index in range(len(old)):
            assert old.name(index) == new.name(index)
            np.testing.assert_array_equal(old.load_mask(index)[:, :], new.load_mask(index)[:, :])
