"""The command line that every benchmark starts from."""

import argparse
from pathlib import Path


def make_parser(module: str, description: str) -> argparse.ArgumentParser:
    """Makes a benchmark's parser from its `__name__` and `__doc__`."""
    return argparse.ArgumentParser(
        prog=f"python -m scripts.benchmarks {module.rpartition('.')[2]}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, help="also write the results to this file")
