"""DeepLab training with in-place activated batch norm. Importing this loads no library."""

import os

from leanseg import moved as moved  # old import paths work from here on

__version__ = "0.1.0"

# ops/, models/, data/ and configs/ are symlinked into this folder. A checkout without symlinks
# (Git on Windows) has small text files in their place, so look beside the package instead.
_here = os.path.dirname(__file__)
if not os.path.isdir(os.path.join(_here, "ops")):
    __path__.append(os.path.dirname(_here))
