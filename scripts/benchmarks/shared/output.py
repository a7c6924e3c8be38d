"""Prints results as Markdown tables, and writes them as JSON."""

import json
from pathlib import Path


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: str) -> None:
    """Prints the row at once, since the next may take minutes."""
    print(f"| {' | '.join(cells)} |", flush=True)


def write_json(path: Path | None, results: object) -> None:
    """Writes the results to the file that --json names, if it names one."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
