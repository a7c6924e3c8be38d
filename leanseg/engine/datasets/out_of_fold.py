"""Chooses, for each image, the models of an ensemble that did not train on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from leanseg.config.run_file import CONFIG_FILE, read_config
from leanseg.config.schema import Config
from leanseg.data.run_tables import Entry
from leanseg.data.source import DataSet, Source, Subset
from leanseg.engine.datasets.earlier_runs import for_scoring
from leanseg.wording import counted


@dataclass(frozen=True)
class OutOfFold:
    """The images to score, and what each model has seen of them."""

    sources: list[Source]
    seen: list[frozenset[str]]  # by model: the fingerprints of its training images and their kin
    is_cross_validation: bool
    left_out: int  # images of train and val that every fold's model has seen

    def unseen_by(self, source: Source, index: int) -> list[int]:
        mark = source.fingerprint(index)
        return [model for model, own in enumerate(self.seen) if mark not in own]

    def count(self, models: range) -> int:
        """Counts the images for which the number of models that did not see them is in a range."""
        each = ((one, index) for one in self.sources for index in range(len(one)))
        return len({one.name(i) for one, i in each if len(self.unseen_by(one, i)) in models})

    def notes(self) -> list[str]:
        count = self.count(range(1, len(self.seen)))
        note = f"Scored only by the models that did not train on them: {counted(count, 'image')}."
        rest = f"Left out, since every model trained on them: {counted(self.left_out, 'image')}."
        return [note] * bool(count) + [rest] * bool(self.left_out)


def out_of_fold(
    cfg: Config,
    runs: Sequence[Path],
    data_set: DataSet,
    sources: list[Source],
    as_val: Callable[[Sequence[Entry]], DataSet],
) -> OutOfFold:
    """Finds what each run trained on. For folds, val is every image that some run held out.

    `as_val` checks the data again with every image in val, against one run's stored pairs.
    """
    stored = [for_scoring(cfg, run).behind_weights for run in runs]
    # A model without tables is taken to have trained on the data's own train.
    usual = data_set.leaking.union(_marks(data_set.train))
    seen = [as_val(own).leaking if own else usual for own in stored]
    saved = (read_config(run / CONFIG_FILE) for run, own in zip(runs, stored, strict=True) if own)
    has_folds = any(getattr(each.data, "folds", None) for each in saved)
    is_crossed = has_folds and cfg.evaluate.split != "test" and any(seen)
    if is_crossed and cfg.evaluate.split == "val":
        by_all, pool = frozenset.intersection(*seen), (data_set.val, data_set.train)
        fair = [Subset(s, [i for i, m in enumerate(_marks(s)) if m not in by_all]) for s in pool]
        if count := sum(map(len, fair)):
            return OutOfFold([*fair], seen, True, sum(map(len, pool)) - count)
    return OutOfFold(sources, seen, is_crossed, 0)


def _marks(source: Source) -> list[str]:
    return [source.fingerprint(index) for index in range(len(source))]
