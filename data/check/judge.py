"""Finds signs that an export was misread, such as masks of instance ids or inverted masks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Problem
from leanseg.data.check.sample import Sample, class_widths
from leanseg.data.check.traits import LAYOUT, Traits, fill_advice
from leanseg.data.source import IGNORE
from leanseg.wording import counted, some

MOST_UNNAMED = 24  # VOC has 21 classes, and is often passed on without their names
Samples = Mapping[str, Sample]  # by the file that a message names


def doubt_of_classes(samples: Samples, unnamed: Mapping[int, str]) -> str | None:
    """Says why the classes that have only a number or a colour may be no classes at all."""
    every = list(samples.values())
    images = Counter(label for one in every for label in one.labels if label in unnamed)
    # Colours and labels have no order of their own, but the first object's is the commonest.
    are_values = all(name.isdecimal() for name in unnamed.values())
    order = sorted(images, key=lambda label: label if are_values else -images[label])
    if _are_instance_ids(every, [label for label in order if label]):
        names = some(unnamed[label] for label in sorted(images) if label)
        return f"the classes {names} look like instance ids, one for each object"
    widths = class_widths(every)
    thin = [unnamed[label] for label in sorted(images) if widths[label] <= 3]
    are_ids = are_values and all(int(name) < 32 for name in unnamed.values())
    if not are_ids and 2 * len(thin) >= len(images) >= 4 and widths.max() > 6:
        return f"the classes {some(thin)} are only specks and thin lines, as smoothed edges are"
    rare = [unnamed[label] for label in sorted(images) if images[label] <= max(1, len(every) / 50)]
    if len(every) > 1 and len(rare) >= 8 and 3 * len(rare) > 2 * len(images):
        return f"the classes {some(rare)} each live in very few images, as instance ids do"
    if len(images) > MOST_UNNAMED:
        return f"{len(images)} classes have no name, as with instance ids or a picture's greys"
    return None


def _are_instance_ids(samples: Sequence[Sample], order: list[int]) -> bool:
    """Whether each label is one patch like the others, as the ids of objects are."""
    held = [(one, own) for one in samples if (own := set(order).intersection(one.labels))]
    if len(order) < 3:
        return False
    in_order = np.mean([own == set(order[: len(own)]) for _, own in held]) >= 0.8
    counts = len({len(own) for _, own in held})
    # A thin object falls to pieces where it is measured.
    most_pieces = 20 if in_order and counts >= 4 else 1.5
    if np.median([one.traits.pieces / len(own) for one, own in held]) > most_pieces:
        return False
    # The organs in a scan are such patches too, but each has its own size, tone or place.
    sizes = [(k, np.log(s.pixels[s.labels.index(k)])) for s, own in held for k in own]
    tones = [(k, tone) for s, _ in held for k, tone in s.traits.tones.items() if k]
    alike = not (_tell_apart(sizes) or _tell_apart(tones) or _usual_mask(samples)[1] < 0.5)
    # Without the order, objects were deleted or tracked. A photo of a few named things has few.
    if not in_order:
        return alike and len(order) >= 5 and bool(np.median([len(own) for _, own in held]) >= 4)
    return (counts >= 3) + (counts >= 4 or len(order) >= 5) + alike >= 2


def _tell_apart(measures: Sequence[tuple[int, float]]) -> bool:
    """Whether a measure varies far less within each label than among all."""
    by_label = defaultdict(list)
    for label, measure in measures:
        by_label[label].append(measure)
    within = sum(np.var(own) * len(own) for own in by_label.values())
    spare = len(measures) - len(by_label)
    return spare > 0 and bool(within + 1e-6 < 0.4 * spare * np.var([m for _, m in measures]))


def doubt_of_likeness(samples: Samples, unnamed: Mapping[int, str]) -> str | None:
    """Says why the masks seem to be made from their images' own pixels, if they do."""
    greys = {}
    for label, name in unnamed.items():
        levels = bytes.fromhex(name[1:]) if name[0] == "#" else [int(name)]
        if 16 < min(levels) <= max(levels) < min(240, min(levels) + 8):
            greys[label] = max(levels)

    def shows_greys(traits: Traits) -> bool:
        (mean, deviation), tones = traits.grey, traits.tones
        gaps = [abs(mean + deviation * tones[k] - greys[k]) for k in greys.keys() & tones.keys()]
        return len(greys) >= 2 and bool(gaps) and bool(np.median(gaps) < 8)

    marked = [one.traits for one in samples.values() if one.traits.pieces and one.traits.tones]
    # Two or three classes may have been made with a threshold on purpose.
    copies = sum((one.is_thresholded and len(one.tones) > 3) or shows_greys(one) for one in marked)
    if 2 * copies > len(marked) and np.mean([one.pieces for one in marked]) > 12:
        return "their classes are the images' own greys, as in a copy or a painted-over picture"
    if 2 * sum(one.is_edges for one in marked) > len(marked):
        return "they mark only the images' own edges"
    return None


def sameness(samples: Samples, root: str) -> Iterator[Problem]:
    """Reports masks that are all alike, as a fixed camera's may be, or look like thresholds."""
    every = list(samples.values())
    usual, variation = _usual_mask(every)
    same = f"the {len(every):,} masks are nearly the same"
    inside = usual == usual[LAYOUT // 2, LAYOUT // 2]
    is_round = inside.sum() < 0.95 * inside.any(axis=0).sum() * inside.any(axis=1).sum()
    is_view = is_round and inside.mean() > 0.5 and not inside[:: LAYOUT - 1, :: LAYOUT - 1].any()
    if len(every) >= 3 and variation < 0.15 and is_view and len(np.unique(usual)) == 2:
        fix = "If the labels are elsewhere, name them with data.masks."
        yield Problem(root, f"{same}, and look like a field of view. {fix}", confirm="pairs")
    elif len(every) >= 6 and variation < 0.02:
        yield Problem(root, f"{same}. Check that they are the labels.", error=False)
    if 2 * sum(one.traits.is_thresholded and one.traits.pieces > 12 for one in every) > len(every):
        cause = "the masks resemble their images, as thresholds do"
        yield Problem(root, f"{cause}. Check that they are the labels.", error=False)


def _usual_mask(samples: Sequence[Sample]) -> tuple[NDArray[np.uint8], float]:
    """The median thumbnail, and how far the masks are from it, as a share of what it marks."""
    layouts = np.array([one.traits.layout for one in samples[:: 1 + len(samples) // 500]])
    usual = np.sort(layouts, axis=0)[len(layouts) // 2]
    counts = np.bincount(usual.ravel(), minlength=256)[:IGNORE]
    marked = (counts.sum() - counts.max()) * len(layouts)
    return usual, (layouts != usual).sum() / marked if marked and len(layouts) > 1 else 1


def odd_masks(samples: Samples, classes: Sequence[str]) -> Iterator[Problem]:
    """Warns of each mask that looks inverted, by its largest class's share or brightness."""
    largest = Counter(one.labels[int(np.argmax(one.pixels))] for one in samples.values())
    if (main := largest.most_common(1)[0][0]) == IGNORE:
        return
    odds, contrasts = {}, {}
    for file, one in samples.items():
        pixels = dict(zip(one.labels, one.pixels, strict=True))
        own, _ = pixels.pop(main, 0), pixels.pop(IGNORE, 0)
        if pixels:  # a mask of nothing but background is common
            odds[file] = np.log((own + 1) / sum(pixels.values()))
        if len(tones := one.traits.tones) == 2 and main in tones:
            contrasts[file] = 2 * tones[main] - sum(tones.values())
    signs = {"the share": _reversed(odds, 0.7), "the brightness": _reversed(contrasts, 0.25)}
    found = {file: what for what, own in signs.items() for file in own}
    for file, what in found.items():
        message = f'is unlike the other masks in {what} of "{classes[main]}". It may be inverted.'
        yield Problem(file, message, error=False)


def _reversed(measures: Mapping[str, float], least_spread: float) -> list[str]:
    """Lists the few files whose measure is far from the others', on the other side of 0."""
    if len(measures) < 4:
        return []
    values = np.array(list(measures.values()))
    usual = np.median(values)
    spread = max(least_spread, 1.5 * np.median(np.abs(values - usual)))  # outliers do not move it
    far = (values * usual < -(usual**2) / 3) & (np.abs(values - usual) > 3.5 * spread)
    if (values * usual < 0).sum() > max(1, len(values) / 3):  # then either side is usual
        return []
    return [file for file, is_far in zip(measures, far, strict=True) if is_far]


def fill_values(samples: Samples) -> Iterator[Problem]:
    """Reports a value, such as -9999, that seems to mean no data although no file says so."""
    fills = {file: fill for file, one in samples.items() if (fill := one.traits.fill)}
    for value, count in Counter(fills.values()).most_common(1):
        message = (
            f"the value {value:g} is far from all others in {counted(count, 'image')}, and would "
            f"spoil their normalisation. {fill_advice(value)}"
        )
        yield Problem(next(f for f in fills if fills[f] == value), message, confirm="pairs")
