"""A file gets its name only if all of it was written, whichever library writes it."""

import sys
from contextlib import contextmanager

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from matplotlib.figure import Figure

from leanseg.files import WriteFailed, atomic_file

PIXELS = np.random.default_rng(0).integers(256, size=(30, 30, 3), dtype=np.uint8)
WRITERS = {
    "jpeg": lambda file: PIL.Image.fromarray(PIXELS).save(file, "JPEG"),
    "png": lambda file: PIL.Image.fromarray(PIXELS).save(file, "PNG"),
    "figure": lambda file: Figure((1, 1)).savefig(file, format="jpg"),
    "npy": lambda file: np.save(file, PIXELS),
    "npz": lambda file: np.savez(file, PIXELS),
    "tiff": lambda file: tifffile.imwrite(file, PIXELS),
    "tiles": lambda file: tifffile.imwrite(file, PIXELS, tile=(16, 16), compression="zlib"),
    "torch": lambda file: torch.save(torch.from_numpy(PIXELS), file),
}


@contextmanager
def room_for(size):
    """No file grows beyond `size` bytes. The write that reaches it is short, and does not fail."""
    if sys.platform != "linux":
        pytest.skip("limits the size of a file")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_short_write_leaves_the_old_file(tmp_path, kind):
    path = tmp_path / "file"
    with atomic_file(path) as file:
        WRITERS[kind](file)
    whole = path.read_bytes()
    for missing in (1, 100, len(whole) // 2):
        with pytest.raises(WriteFailed), room_for(len(whole) - missing), atomic_file(path) as file:
            WRITERS[kind](file)
        assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
