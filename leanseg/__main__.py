"""`python -m leanseg` is `leanseg`."""

import sys

from leanseg.cli import main

if __name__ == "__main__":
    sys.exit(main())
