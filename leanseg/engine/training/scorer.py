"""Scores a run's model, and keeps its best weights beside the score that is theirs.

A resume trusts no stored score, since the data may have changed, and validates the saved weights:

- If no class's IoU moves beyond rounding, the old score stands. Otherwise a gain has to beat the
  new one, and the count of validations without a gain goes on.
- With no step left, the last step's weights are validated too, and saved if they now score best.
  Without checkpoints they are gone, and a changed score leaves `final_miou` null.
- Weights that a kill left ahead of the checkpoint count, with their own step.
- Deleted weights are chosen afresh. Damaged ones, or those of another model, are refused.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from leanseg.config.schema import TrainConfig
from leanseg.data.check.problems import counted
from leanseg.data.io.text import printable
from leanseg.data.io.windows import histogram
from leanseg.data.source import DataSet, Source
from leanseg.engine.inference.examples import Extremes
from leanseg.engine.inference.findings import Findings, save_findings
from leanseg.engine.records.best import BestWeights
from leanseg.engine.records.log import RunLog
from leanseg.engine.records.scores import MIOU, Monitor
from leanseg.engine.records.summary import History, same_scores, say_new_best
from leanseg.engine.records.weights import FILE_NAME, ModelInfo, save_weights
from leanseg.engine.training.halt import halt_together
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.recalibration import recalibrated
from leanseg.engine.training.step import TrainStep
from leanseg.engine.training.validate import Picture, validate
from leanseg.engine.training.world import RunContext
from leanseg.errors import UserError
from leanseg.files import atomic_file

Record = dict[str, Any]  # a validation's line in the log


@dataclass
class Scorer:
    """Validates the model, and saves its best weights. All ranks must call it together."""

    train: TrainConfig
    context: RunContext
    step: TrainStep
    val: Source
    info: ModelInfo
    history: History
    _: KW_ONLY
    workers: int
    label: str
    log: RunLog | None
    say: Callable[[str], None]
    plain_loader: Loader | None = None  # images as validation sees them, for the norms' statistics
    keeps_findings: bool = True  # of the best weights, for the report

    def __post_init__(self) -> None:
        self.folder, self.world, self.stop = self.context
        self.monitor = Monitor.among(self.info.classes, self.train.monitor)

    def validate(self) -> None:
        with self._scored_model():
            record, picture, findings = self._score(self.history.done)
            self._keep_if_best(record, findings)
        self.history.add_score(self.monitor.of_record(record))
        self._report(record, picture)

    def score_again(self, weights: BestWeights | None) -> bool:
        """Validates the saved best `weights` after a resume. True if the history has changed.

        A checkpoint's scores may be of other data, and after a kill of other weights.
        """
        history = self.history
        best, latest = history.best, history.latest
        if not (best and latest):
            return False
        has_ended = history.done == self.train.steps or history.stops_early(self.train)
        history.best = weights and self._score_of(weights)
        if history.best and _agree(history.best, best):
            history.best = best = history.best | best  # an older record gains the scores it lacks
        # The checkpoint's own weights were validated too, and may now be the better ones.
        if history.is_validated() and (has_ended or history.best != best):
            with self._scored_model():
                record, picture, findings = self._score(history.done)
                if not _agree(record, latest):
                    self._keep_if_best(record, findings)
                    self._report(record, picture)
                elif history.best != best:
                    self._keep_if_best(record | latest, findings)
        if weights is None:
            self.say(f"{self.folder / FILE_NAME} was gone, so the best is chosen afresh.")
        if history.best:
            old, new = ((self.monitor.of_record(r), r["val_step"]) for r in (best, history.best))
            say_new_best(self.say, self.label, old, new, self.monitor)
            # On the same data the count goes on untouched, even if the weights are gone or ahead.
            is_other_data = history.latest != latest or (
                weights is not None and history.best != best and (new[1] == old[1] or new < old)
            )
            if is_other_data:
                history.to_beat = new[0]
                if new[1] == history.done != old[1] and not has_ended:
                    history.without_gain = 0
        return (history.best, history.latest) != (best, latest)

    @contextmanager
    def _scored_model(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.step.scored_weights())
            if self.plain_loader and self.train.recalibrate not in (0, "auto"):
                with closing(self._plain_images(self.plain_loader)) as batches:
                    stack.enter_context(recalibrated(self.step, batches))
            yield

    def _plain_images(self, loader: Loader) -> Generator[torch.Tensor]:
        with closing(loader.batches(0, self.train.recalibrate, pinned=False)) as batches:
            for _ in range(self.train.recalibrate):
                problem = None
                try:
                    images = next(batches)[0]
                except UserError as error:
                    problem = str(error)
                halt_together(self.world, self.stop, problem)  # or synchronised norms would wait
                yield images

    def _score_of(self, weights: BestWeights) -> Record:
        """Validates saved weights in the run's model: the device may have no room for a second."""
        model = self.step.model
        own = {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}
        try:
            model.load_state_dict(weights.tensors)  # the same on every rank
            record, _, findings = self._score(weights.step)
            self._keep_findings(findings, weights.step)
            return record
        finally:
            model.load_state_dict(own)

    def _score(self, number: int) -> tuple[Record, Picture | None, Findings]:
        """Validates the model as it is, whose weights are those of step `number`."""
        outcome, problem, extremes = None, None, Extremes()
        try:
            outcome = validate(
                *(self.step, self.val, self.info, self.world, self.stop),
                workers=self.workers,
                room=self.history.activation_bytes or 0,
                extremes=extremes if self.keeps_findings else None,
            )
        except UserError as error:
            problem = str(error)
        halt_together(self.world, self.stop, problem)
        assert outcome is not None
        confusion, picture = outcome
        confusion.counts = torch.stack(self.world.gather(confusion.counts.cpu())).sum(0)
        extremes.merge(self.world.gather(extremes))
        classes, colours = self.info.classes, self.info.colours
        findings = Findings(classes, colours, confusion, extremes.worst, extremes.best)
        scores = confusion.scores(classes)
        record = {
            "step": number,
            "monitor": self.monitor.name,
            "score": self.monitor.of(scores),
            "pixel_accuracy": confusion.pixel_accuracy(),
            **scores,
        }
        return {f"val_{key}": value for key, value in record.items()}, picture, findings

    def _keep_if_best(self, record: Record, findings: Findings) -> None:
        """Saves the model's present weights if `record` is the best. The later wins a tie."""
        history, path, score = self.history, self.folder / FILE_NAME, self.monitor.of_record
        if history.best is None or score(record) >= score(history.best):
            history.best = record
            self.world.on_rank_zero(
                lambda: save_weights(path, self.step.model, self.info, history.done)
            )
            self._keep_findings(findings, history.done)

    def _keep_findings(self, findings: Findings, step: int) -> None:
        if self.keeps_findings and self.world.is_first:
            save_findings(self.folder, findings, step)

    def _report(self, record: Record, picture: Picture | None) -> None:
        done, self.history.latest = self.history.done, record
        if self.log:
            self.log.write(record)
            if picture:
                self.log.write_picture(done, *picture)
                with atomic_file(self.folder / "overlays.jpg") as file:
                    file.write(picture[0])
        shown = dict.fromkeys((MIOU, self.monitor))
        parts = [f"{monitor.title} {monitor.of_record(record):.4f}" for monitor in shown]
        if self.train.patience and self.history.without_gain:
            parts.append(f"no gain ({self.history.without_gain} of {self.train.patience})")
        self.say(f"{self.label} {done}/{self.train.steps}: val {', '.join(parts)}")


def _agree(new: Record, old: Record) -> bool:
    """Whether two validations match. The old one then stands, so a resume changes no result."""
    same_step = new["val_step"] == old["val_step"]
    return same_step and same_scores(old["val_class_iou"], new["val_class_iou"])


def checked_monitor(name: str, data_set: DataSet) -> Monitor:
    """Reads train.monitor, and refuses a class that no validation mask has."""
    monitor, val = Monitor.among(data_set.classes, name), data_set.val
    if monitor.of_class is None:
        return monitor
    label = data_set.classes.index(monitor.of_class)
    if not any(histogram(val.load_mask(index))[label] for index in range(len(val))):
        raise UserError(
            printable(
                f"train.monitor={name}, but no pixel of the validation split has that class, so "
                "its IoU cannot choose the best weights. Put images with it in that split, or "
                "monitor another class, miou or dice."
            )
        )
    return monitor


def idle_patience(train: TrainConfig) -> str | None:
    """Warns of a run too short for train.patience. The first validation is always a gain."""
    before_the_end = (train.steps - 1) // train.validate_every if train.validate_every else 0
    if not train.patience or before_the_end > train.patience:
        return None
    return (
        f"train.patience={train.patience} cannot stop this run, which has "
        f"{counted(before_the_end, 'validation')} before its last step. Validate more often with "
        "train.validate_every."
    )
