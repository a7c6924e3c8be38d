"""A cache of decoded images on disk, for runs that wait for their data.

Decoding is most of a crop's cost. From the cache, only the crop's own rows are read.
"""

import math
import os
import shutil
import warnings
from pathlib import Path

from leanseg.data.io.cache_files import digest, read_array, write_array
from leanseg.data.source import Image, Mask, Source, Subset, first_pixel

RESERVE = 10 * 2**30  # bytes left free: checkpoints may share the disk
SIZE_SAMPLES = 12


class DecodedCache(Subset):
    """The same samples as `source`. Each is stored when it is first loaded.

    Only `load` uses the cache, which does not keep which pixels have no data.
    """

    def __init__(self, source: Source, folder: Path) -> None:
        super().__init__(source, range(len(source)))
        self.folder = folder

    def load(self, index: int) -> tuple[Image, Mask]:
        image_file, mask_file = self._files(index)
        image, mask = read_array(image_file), read_array(mask_file)
        if image is not None and mask is not None:
            return image, mask
        image, mask = self.source.load(index)
        fits = self.room() > image.nbytes + mask.nbytes
        if not (fits and write_array(image_file, image) and write_array(mask_file, mask)):
            warnings.warn(
                f"{self.folder} is read-only or has under {RESERVE >> 30} GiB free, so no more "
                "images are cached. Set LEANSEG_CACHE to a folder with room.",
                stacklevel=1,
            )
        return image, mask

    def estimated_bytes(self) -> tuple[int, int]:
        """Estimates the size of the whole cache, and of the part that is not stored yet."""
        indices = range(0, len(self), math.ceil(len(self) / SIZE_SAMPLES))
        pixel = first_pixel(self.source).nbytes + 1
        sizes = {index: math.prod(self.load_mask(index).shape) * pixel for index in indices}
        missing = [sizes[index] for index in sizes if not os.path.exists(self._files(index)[1])]
        return sum(sizes.values()) * len(self) // len(sizes), sum(missing) * len(self) // len(sizes)

    def room(self) -> int:
        return self.free_bytes() - RESERVE

    def _files(self, index: int) -> tuple[Path, Path]:
        key = digest([self.name(index), self.fingerprint(index)])
        return self.folder / f"{key}.image.npy", self.folder / f"{key}.mask.npy"

    def free_bytes(self) -> int:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0
