"""Generated scenes, for a first run that needs no download.

Colour tells only half. A warm object is a disc or a ring, which takes its shape to decide.
A cool one is striped or spotted, in the same two shades and of any outline, which takes its
texture. So a network that has learnt only colours scores under 0.5 mIoU.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import DataSet, Image, Mask, Source

CLASSES = ("background", "disc", "ring", "stripes", "spots")
COLOURS = ((40, 40, 40), (230, 60, 50), (250, 210, 40), (50, 120, 240), (60, 200, 110))
DISC, RING, STRIPES, SPOTS = 1, 2, 3, 4
VERSION = 1  # of the drawing, for caches


def open_demo(size: tuple[int, int]) -> DataSet:
    """Makes the data set of `data=demo`, with images of this height and width."""
    return DataSet(Scenes("train", 8192, size), Scenes("val", 96, size), CLASSES, COLOURS)


@dataclass(frozen=True)
class Scenes(Source):
    """Two large objects on a cloudy ground. Outlines grow with `size`, and textures do not."""

    split: str
    count: int
    size: tuple[int, int]

    def __len__(self) -> int:
        return self.count

    def name(self, index: int) -> str:
        return f"demo/{self.split}/{index}"

    def fingerprint(self, index: int) -> str:
        return f"{self.name(index)} {self.size} {VERSION}"

    def load(self, index: int) -> tuple[Image, Mask]:
        rng = np.random.default_rng([self.split == "val", index])
        height, width = self.size
        clouds = rng.uniform(70, 180, (5, 5, 1)) + rng.uniform(-18, 18, (5, 5, 3))
        image = cv2.resize(clouds.astype(np.float32), (width, height))
        mask = np.zeros(self.size, np.uint8)

        # The objects face each other across the centre, so neither hides much of the other.
        angle = rng.uniform(0, 2 * np.pi)
        offset = np.array([np.cos(angle), np.sin(angle)])
        offset *= 0.25 / np.abs(offset).max()
        for side in (1, -1):
            label = int(rng.integers(DISC, SPOTS + 1))
            centre = (0.5 + side * offset + rng.uniform(-0.04, 0.04, 2)) * (width, height)
            inside = _outline(label, centre, self.size, rng)
            image[inside] = _surface(label, inside, rng)
            mask[inside] = label

        image += rng.integers(-12, 13, image.shape, np.int8)
        return image.clip(0, 255).astype(np.uint8), mask


def _outline(
    label: int, centre: NDArray[np.float64], size: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.bool_]:
    corners = 48 if label in (DISC, RING) else int(rng.choice((4, 5, 48)))
    area = rng.uniform(0.2, 0.28) * min(size) ** 2
    radius = np.sqrt(2 * area / (corners * np.sin(2 * np.pi / corners)))
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
    points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    inside = np.zeros(size, np.uint8)
    cv2.fillConvexPoly(inside, points.round().astype(np.int32), 1)
    if label == RING:
        cv2.circle(inside, centre.round().astype(int).tolist(), round(0.42 * radius), 0, cv2.FILLED)
    return inside.view(np.bool_)


def _surface(label: int, inside: NDArray[np.bool_], rng: np.random.Generator) -> Image:
    """Colours an object: with one colour for all its pixels, or with a texture."""
    if label in (DISC, RING):
        return rng.uniform((190, 50, 10), (250, 190, 70))
    shades = rng.uniform(((10, 40, 90), (70, 160, 170)), ((50, 100, 160), (130, 230, 250)))
    rows, columns = np.nonzero(inside)
    turn = np.exp(1j * rng.uniform(0, np.pi)) * 2 * np.pi / rng.uniform(8, 12)
    phase = ((columns + 1j * rows) * turn).astype(np.complex64)
    wave = np.sin(phase.real)
    if label == SPOTS:
        wave += np.sin(phase.imag)
    # Both textures are a third light, so the shades' shares give no class away either.
    light = wave > (0.5 if label == STRIPES else 0.39)
    return np.asarray(shades[light.view(np.uint8)], np.float32)
