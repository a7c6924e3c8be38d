"""Divides train and val into folds for cross-validation, and keeps related images in one fold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.errors import UserError
from leanseg.wording import counted


def fold_numbers(
    groups: NDArray[Any], draws: NDArray[Any], pixels: NDArray[Any], folds: int
) -> NDArray[Any]:
    """Gives each image its fold. `pixels` is images × classes.

    Each group goes to the fold that is smallest so far: the largest groups first, and among
    equals those with the rarest class, which spreads that class over the folds.
    """
    _, first, own, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < folds:
        fix = f"Use data.folds={len(sizes)}" if len(sizes) > 1 else "Leave data.folds out"
        raise UserError(
            f"data.folds={folds} needs as many unrelated images or groups, and train and val have "
            f"{counted(len(groups), 'image')} in {counted(len(sizes), 'group')}. Copies, "
            f"neighbouring frames and overlapping tiles are one group. {fix}, or label more images."
        )
    shown = pixels > 0
    rarest = np.where(shown, shown.sum(axis=0), len(groups)).min(axis=1)
    filled, fold_of = np.zeros(folds, int), np.empty(len(sizes), int)
    for group in np.lexsort([draws[first], rarest[first], -sizes]):
        fold_of[group] = filled.argmin()
        filled[fold_of[group]] += sizes[group]
    return fold_of[own]
