"""Scores a run's model, and keeps its best weights beside the score that is theirs.

A resume trusts no stored score, since the data may have changed, and validates the saved weights:

- If no class's IoU moves beyond rounding, the old score stands. Otherwise a gain has to beat the
  new one, and the count of validations without a gain goes on.
- With no step left, the last step's weights are validated too, and saved if they now score best.
- Weights that a kill left ahead of the checkpoint count, with their own step.
- Deleted weights are chosen afresh. Damaged ones, or those of another model, are refused.
"""

from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from math import ceil, isqrt
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from leanseg import clock
from leanseg.config.schema import Config
from leanseg.data.source import Source, Subset
from leanseg.engine.inference.findings import Findings, save_findings
from leanseg.engine.migrations.stored import logged_step
from leanseg.engine.records.interval import interval_scores
from leanseg.engine.records.log import RunLog
from leanseg.engine.records.scores import MIOU, Monitor
from leanseg.engine.records.summary import History, same_scores, say_new_best
from leanseg.engine.records.weights import FILE_NAME, ModelInfo, read_info, save_weights, saved_step
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.step import TrainStep
from leanseg.engine.training.stopping import halting_together
from leanseg.engine.training.validate import validate
from leanseg.engine.training.world import RunContext
from leanseg.errors import UserError
from leanseg.tables import percent

Record = dict[str, Any]  # a validation's line in the log
SavedWeights = tuple[dict[str, Tensor], int]  # and their step


@dataclass
class Scorer:
    """Validates the model, and saves its best weights. All ranks must call it together."""

    cfg: Config
    context: RunContext
    step: TrainStep
    val: Source
    info: ModelInfo
    loader: Loader  # the training loader, whose workers and batch size validation follows
    keeps_findings: bool = True  # of the best weights, for the report
    groups: Mapping[str, int] = field(default_factory=dict)  # the data set's, for the interval

    def __post_init__(self) -> None:
        self.folder, self.world, _ = self.context
        self.train, self.label = self.cfg.train, self.cfg.bn.name
        self.monitor = Monitor.among(self.info.classes, self.train.monitor)
        self._saved: SavedWeights | None = None
        self._batches = 0 if self.train.recalibrate == "auto" else self.train.recalibrate

    def validate(self, history: History, log: RunLog | None, earlier: Record | None = None) -> None:
        """Scores the present step. `earlier` is its score from before a resume, if it has one."""
        with self.step.scored_weights():
            self._recalibrate(self._batches)
            findings, sheet = validate(self.step, self.val, self.info, self.context, self.loader)
            record, score = self._record(findings, history.done, earlier), self.monitor.of_record
            # The later wins a tie. A record that only repeats the best leaves the file alone.
            if (best := history.best) is None or (score(record) >= score(best) and record != best):
                history.best, path, model = record, self.folder / FILE_NAME, self.step.model
                info = replace(self.info, uncertainty=findings.uncertainty)
                self.world.on_rank_zero(lambda: save_weights(path, model, info, history.done))
                if self.keeps_findings and self.world.is_first:
                    save_findings(self.folder, findings, history.done)
        if not earlier:
            history.add_score(score(record))
        elif _stands(earlier, record):
            return
        history.latest = record
        if log:
            log.write(record)
            if sheet:
                log.write_picture(history.done, sheet)
        shown = dict.fromkeys((MIOU, self.monitor))
        parts = [f"{monitor.title} {percent(monitor.of_record(record))}" for monitor in shown]
        if self.train.patience and history.without_gain:
            parts.append(f"no gain ({history.without_gain} of {self.train.patience})")
        self.world.say(f"{self.label} {history.done}/{self.train.steps}: val {', '.join(parts)}")

    def rehearse(self) -> float:
        """Does a part of a validation's work, and estimates the seconds that the rest takes."""
        turns, batches = ceil(len(self.val) / self.world.size), isqrt(self._batches)
        part = Subset(self.val, range(0, len(self.val), isqrt(turns - 1) + 1))
        with self.step.scored_weights():
            began = clock.elapsed()
            self._recalibrate(batches)
            middle = clock.elapsed()
            validate(self.step, part, self.info, self.context, self.loader)
            rest = (clock.elapsed() - middle) * (turns / ceil(len(part) / self.world.size) - 1)
        return rest + (middle - began) * (self._batches / batches - 1 if batches else 0)

    def read_saved(self, best: Record) -> None:
        """Reads the run's weights file for `score_again`. `best` is the checkpoint's record."""
        self._saved = self.world.on_rank_zero(lambda: self._read(self.folder / FILE_NAME, best))

    def score_again(self, history: History, log: RunLog | None) -> bool:
        """Validates the saved weights after a resume. True if that has changed the history."""
        best, latest, saved, self._saved = history.best, history.latest, self._saved, None
        if not (best and latest):
            return False
        has_ended = history.has_ended(self.train)
        history.best = None
        if saved:
            with self.step.scored_weights():
                self.step.model.load_state_dict(saved[0])
                findings, _ = validate(self.step, self.val, self.info, self.context, self.loader)
            history.best = self._record(findings, saved[1], best)
            if self.keeps_findings and self.world.is_first:
                save_findings(self.folder, findings, saved[1])
        else:
            self.world.say(f"{self.folder / FILE_NAME} was gone, so the best is chosen afresh.")
        # The checkpoint's own weights were validated too, and may now be the better ones.
        if history.is_validated() and (has_ended or not _stands(best, history.best)):
            self.validate(history, log, earlier=latest)
        if history.best:
            old, new = ((self.monitor.of_record(r), r["val_step"]) for r in (best, history.best))
            say_new_best(self.world.say, self.label, old, new, self.monitor)
            # On the same data the count goes on untouched, even if the weights are gone or ahead.
            is_rescored = not _stands(best, history.best) and (new[1] == old[1] or new < old)
            if history.latest != latest or (saved and is_rescored):
                history.to_beat = new[0]
                if new[1] == history.done != old[1] and not has_ended:
                    history.without_gain = 0
        return (history.best, history.latest) != (best, latest)

    def _record(self, findings: Findings, step: int, earlier: Record | None) -> Record:
        """Makes a validation's record. An earlier one stands if only rounding sets them apart."""
        scores = findings.confusion.scores(self.info.classes)
        plain = {"step": step, "monitor": self.monitor.name, "score": self.monitor.of(scores)}
        plain |= {"pixel_accuracy": findings.confusion.pixel_accuracy(), **scores}
        plain |= interval_scores(findings.overlaps, self.groups)
        record = {f"val_{key}": value for key, value in plain.items()}
        is_same_step = earlier and earlier["val_step"] == step
        if earlier and is_same_step and same_scores(earlier["val_class_iou"], scores["class_iou"]):
            return record | earlier  # an older release's record gains the scores that it lacks
        return record

    def _recalibrate(self, count: int) -> None:
        if count:
            with closing(self._first_crops(count)) as batches:
                self.step.recalibrate(batches)

    def _first_crops(self, count: int) -> Generator[Tensor]:
        with closing(replace(self.loader, accumulate=1).batches(0, count)) as batches:
            for _ in range(count):
                with halting_together(self.context):  # or synchronised norms would wait
                    images = next(batches)[0]
                yield images

    def _read(self, path: Path, best: Record) -> SavedWeights | None:
        if not path.exists():
            return None
        # These follow the data, which may change while a run is stopped.
        loose = {key: getattr(self.info, key) for key in ("colours", "levels", "deep", "no_data")}
        with suppress(UserError):
            if replace(read_info(path), **loose) == self.info:
                tensors = safetensors.torch.load(path.read_bytes())  # not mapped: it gets replaced
                return tensors, saved_step(path) or logged_step(self.folder, best, self.monitor)
        raise UserError(
            f"{path} cannot be read, or is not this run's. Restore it, or move it away to go on "
            "without the best weights so far."
        )


def _stands(old: Record, new: Record | None) -> bool:
    """Whether a new record repeats every score of an old one."""
    return new is not None and old.items() <= new.items()
