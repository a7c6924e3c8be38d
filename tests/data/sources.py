"""Small data sets for the tests: in memory, and as files."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from leanseg.data.palette import default_colours
from leanseg.data.source import DataSet, Source


@dataclass
class InMemory(Source):
    samples: list
    version: str = ""
    reads: int = 0

    def __len__(self):
        return len(self.samples)

    def name(self, index):
        return f"sample {index}"

    def load(self, index):
        self.reads += 1
        return self.samples[index]

    def load_mask(self, index):
        return self.load(index)[1]

    def fingerprint(self, index):
        return self.version + self.samples[index][1].tobytes().hex()


def in_memory(samples, **fields):
    source = InMemory(samples)
    return DataSet(source, source, tuple("abcdefgh"), default_colours(8), **fields)


def blocks(height, width, seed=0):
    """Squares of 16 pixels whose grey level is 30 times their class."""
    cells = np.random.default_rng(seed).integers(1, 8, (height // 16, width // 16), np.uint8)
    mask = cells.repeat(16, axis=0).repeat(16, axis=1)
    return np.dstack([mask * 30] * 3), mask


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def save_pair(image_file, mask_file, mask):
    save(mask_file, mask)
    save(image_file, np.full((*np.shape(mask), 3), 100))


def save_camvid(root, splits=("train", "val")):
    for split in splits:
        for seed in range(2):
            image, mask = blocks(32, 48, seed)
            save(root / split / f"{split}{seed}.png", image + len(split))
            save(root / f"{split}annot" / f"{split}{seed}.png", mask)


def save_cityscapes(root, split, stem, mask, labels="gtFine"):
    mask_file = root / labels / split / "ulm" / f"{stem}_{labels}_labelIds.png"
    save_pair(root / "leftImg8bit" / split / "ulm" / f"{stem}_leftImg8bit.png", mask_file, mask)
    return mask_file
