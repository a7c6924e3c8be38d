"""`python train.py …` is `leanseg train …`."""

import sys

from leanseg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
