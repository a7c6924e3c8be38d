"""Divides the checked pairs into train and val, and reports any image that leaks between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from leanseg.data.check.folds import fold_numbers
from leanseg.data.check.hold_out import hold_out
from leanseg.data.check.problems import Problem
from leanseg.data.check.related import Chosen, Relations, relate
from leanseg.data.check.sample import Split, count_pixels
from leanseg.data.check.sweep import sweep
from leanseg.data.io.cache_files import digest
from leanseg.data.source import UNUSED
from leanseg.wording import counted

NAMED_PARTNERS = 200  # leaks for which the training image is looked up


@dataclass(frozen=True)
class Plan:
    """How to divide a source. Each sequence has an entry for each of its pairs."""

    splits: Sequence[str]  # "" for a pair that is free to go to train or to val
    draws: Sequence[float]  # from 0 to 1: a free pair goes to val if its number is below `share`
    share: float  # of the pairs, for val
    families: Sequence[str]  # pairs with the same one stay together; "" is none
    preferred: Sequence[str] = ()  # for free pairs: their splits in an earlier run, or ""
    folds: int | None = None  # if given, val is one `fold` of all pairs in train and val
    fold: int = 0


def relations_of(
    pairs: Sequence[tuple[Split, int]], plan: Plan | None, root: str, fresh: bool
) -> Relations:
    """Finds the related images among the pairs. It is cached while no name or pixel changes."""
    names = [split.source.name(index) for split, index in pairs]
    digests = [split.good[index].digest for split, index in pairs]
    families = [plan.families[index] if plan else "" for _, index in pairs]
    looks = [split.good[index].likeness for split, index in pairs]
    key = digest([*names, *digests, *families])
    (found,) = sweep(
        "Comparing", root, [key], lambda _: relate(names, looks, digests, families), fresh, False
    )
    assert isinstance(found, Relations)
    return found


def divided(whole: Split, plan: Plan, relations: Relations, notes: list[str]) -> list[str]:
    """Chooses each pair's split, and says so in `notes`. A bad pair without one goes to train."""
    chosen, good = [split or "train" for split in plan.splits], list(whole.good)
    if not good or (all(plan.splits[index] for index in good) and not plan.folds):
        return chosen
    pixels = np.array([count_pixels([sample]) for sample in whole.good.values()])
    given, draws = np.array(plan.splits, object)[good], np.array(plan.draws)[good]
    if plan.folds:
        pool = np.isin(given, ("", "train", "val"))
        numbers = fold_numbers(relations.groups()[pool], draws[pool], pixels[pool, :-1], plan.folds)
        for index, number in zip(np.array(good)[pool], numbers, strict=True):
            chosen[index] = "val" if number == plan.fold else "train"
        notes.append(
            f"Train and val are divided into {plan.folds} folds, and val is data.fold={plan.fold}. "
            "Groups and related images stay together."
        )
        return chosen
    fixed = np.where(given == "", np.array(plan.preferred or plan.splits, object)[good], given)
    alone = np.arange(len(good))
    copies = replace(relations, links=relations.links[:0], scenes=alone)
    named = np.array([plan.families[index] or f"\0{index}" for index in good], object)
    # If the images cannot be kept apart, ask for less. What then leaks is reported.
    for bonds, settled in (
        (relations, fixed),
        (relations, given),
        (copies, given),
        (replace(copies, units=np.unique(named, return_inverse=True)[1]), given),
        (replace(copies, units=alone), given),
    ):
        splits = hold_out(bonds, draws, pixels[:, :-1], plan.share, settled)
        if {"train", "val"} <= set(splits) or "val" in given:
            break
    for index, split in zip(good, splits, strict=True):
        chosen[index] = str(split)
    if "val" in splits and "val" not in given:
        notes.append(
            f"There is no validation split, so about {plan.share:.0%} of the pairs are held out "
            "(data.val_share). Copies, neighbouring frames and overlapping tiles stay together."
        )
    if count := int(((splits == UNUSED) & (given == "")).sum()):
        notes.append(f"Left out, so that val shows nothing of train: {counted(count, 'pair')}.")
    return chosen


def find_leaks(
    relations: Relations, names: Sequence[str], homes: Sequence[str], seen: Sequence[bool]
) -> tuple[Chosen, list[Problem]]:
    """Marks the images of val and test that show what was trained on, with a warning for each.

    `homes` are the images' splits, and `seen` says which an earlier run has trained on.
    """
    splits, earlier = np.array(homes, object), np.array(seen, bool)
    trained = (splits == "train") | earlier
    leaking = relations.near(trained) & np.isin(splits, ("val", "test"))
    first = {relations.units[at]: int(at) for at in np.flatnonzero(trained)[::-1]}
    problems: list[Problem] = []
    for at in np.flatnonzero(leaking).tolist():
        split, copy = homes[at], first.get(relations.units[at])
        if earlier[at]:
            fault = f"is in {split}, but the weights were trained on it"
        elif copy is not None:
            also = "" if names[copy] == names[at] else f" (a duplicate of {names[copy]})"
            fault = f"the same image is in train and {split}{also}"
        else:
            other = "an image"
            if len(problems) < NAMED_PARTNERS:
                near = relations.near(np.arange(len(names)) == at) & trained
                other = names[int(near.argmax())]
            fault = f"is in {split}, and overlaps or looks the same as {other} in train"
        advice = "so its score will flatter the model. Keep related images in one split."
        problems.append(Problem(names[at], f"{fault}, {advice}", error=False))
    return leaking, problems
