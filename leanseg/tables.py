"""Lays out rows of text as a table for the terminal."""

from collections.abc import Sequence

from tabulate import tabulate


def text_table(
    rows: Sequence[Sequence[str]], right: Sequence[int] = (), widest: int | None = None
) -> str:
    """Aligns the columns to the left, but for those in `right`. A cell wraps at `widest`."""
    sides = ["right" if column in right else "left" for column in range(len(rows[0]))]
    # A class may be called 007 or 1e3, which tabulate would rewrite as a number.
    return tabulate(
        rows, tablefmt="plain", colalign=sides, maxcolwidths=widest, disable_numparse=True
    )


def percent(share: float | None) -> str:
    """Spells a score from 0 to 1 as people read it."""
    return "-" if share is None else f"{100 * share:.1f}"
