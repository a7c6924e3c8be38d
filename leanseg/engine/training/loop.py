"""The training loop: step, log, validate, save; and stop in good order when it has to."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leanseg.data.io.text import printable
from leanseg.data.source import Source
from leanseg.engine.memory.measure import StepMemory
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.records.best import BestWeights, read_best
from leanseg.engine.records.checkpoints import save_checkpoint
from leanseg.engine.records.final_table import why_stopped
from leanseg.engine.records.log import Listener, RunLog
from leanseg.engine.records.scores import MIOU, Monitor
from leanseg.engine.records.summary import History
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.feed import Feed
from leanseg.engine.training.halt import Halt, halt_together
from leanseg.engine.training.optimiser import LrSchedule
from leanseg.engine.training.pace import Pace, Supply
from leanseg.engine.training.progress import ProgressBar
from leanseg.engine.training.scorer import Scorer
from leanseg.engine.training.step import Batch, StepResult, TrainStep
from leanseg.engine.training.timing import LaunchedStep, read_back, timing_event
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.signals import StopRequest

READ_EVERY = {"cpu": 1, "cuda": 5}  # steps between two waits for the device
MOST_FAILURES = 10  # steps in a row that may be skipped


@dataclass(kw_only=True)
class Trainer:
    step: TrainStep
    feed: Feed
    val: Source
    info: ModelInfo
    schedule: LrSchedule
    lr: float
    seed: int
    validate_every: int
    checkpoint_every: int
    folder: Path
    label: str
    world: World
    stop: StopRequest
    setting: dict[str, Any]  # saved with each checkpoint, for a resume to compare
    supply: Supply | None = None  # what can be done about a slow feed
    advises_on_data: bool = True  # a twin does not repeat its run's advice
    keeps_findings: bool = True  # nor has it a report
    has_old_costs: bool = False  # its memory and time were measured with other settings
    listener: Listener | None = None
    monitor: Monitor = MIOU
    patience: int = 0  # validations without a gain before the run stops; 0 is never
    plain_feed: Feed | None = None  # see Scorer
    recalibrate: int = 0
    history: History = field(default_factory=History)
    log_lengths: dict[str, int] = field(default_factory=dict)
    _best_weights: BestWeights | None = field(default=None, init=False)  # until they are scored

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """All ranks must call it together."""
        self.step.load_state_dict(checkpoint["state"])
        self.history = History(**checkpoint["history"])
        self.log_lengths = checkpoint["log_lengths"]
        if best := self.history.best:  # or else the first validation replaces whatever is there
            self._best_weights = self.world.on_rank_zero(
                lambda: read_best(self.folder, self.info, best, self.monitor)
            )
            if self.history.to_beat is None:  # format version 1 kept no count
                self.history.to_beat = self.monitor.of_record(best)

    def stops_early(self) -> bool:
        """The same on every rank, since all of them have every score."""
        return self.history.stops_early(self.patience, self.schedule.steps)

    def run(self, trial: int | None = None) -> History:
        """Trains to the end, or until it stops early. A `trial` only measures that many steps."""
        history, self._end = self.history, trial or self.schedule.steps
        self._start = self._saved = history.done
        self._pending: list[LaunchedStep] = []
        self._failures: deque[list[int]] = deque(maxlen=MOST_FAILURES)
        self._last_end: Any = None  # the timing event at the end of the latest step that was read
        self._last_step: dict[str, Any] | None = None  # and that step's record
        kind = self.step.device.type
        with ExitStack() as stack:
            self._log: RunLog | None = None  # rank 0's alone
            self.world.on_rank_zero(lambda: self._open_log(stack))
            self._bar = stack.enter_context(
                ProgressBar(self.label, history.done, self._end, visible=self.world.is_first)
            )
            self._pace = self.supply and Pace(
                self.supply, self.world, self._bar.say, advises=self.advises_on_data
            )
            batches = self._batches(stack)
            try:
                if not trial and self._scorer().score_again(self._best_weights):
                    self._save()
                self._best_weights = None
                while True:
                    if not trial:
                        self._validate_and_save()
                    if history.done == self._end or self.stops_early():
                        self._finish()
                        return history
                    if self._pace and (faster := self._pace.faster_feed(self._end - history.done)):
                        batches.close()
                        self.feed = faster
                        batches = self._batches(stack)
                    self._train_step(batches)
                    if history.done % READ_EVERY[kind] == 0 or history.done == self._end:
                        self._record()
            except Halt as halt:
                self._record()
                if not trial and history.done > self._saved:
                    self._save()
                raise halt.reason(history.done) from None

    def _finish(self) -> None:
        if self._pace:
            self._pace.advise()
        if self.stops_early():
            done, count = self.history.done, self.history.without_gain
            self._bar.say(why_stopped(self.label, done, self._end, self.monitor, count))
            if done == self._start:
                self._bar.say(f"To train it further, set train.patience above {count}, or to 0.")

    def _batches(self, stack: ExitStack) -> Generator[Any]:
        pinned = self.step.device.type == "cuda"
        batches = self.feed.batches(self.history.done, self._end, pinned=pinned)
        return stack.enter_context(closing(batches))

    def _train_step(self, loader: Iterator[Any]) -> None:
        done, asked = self.history.done, time.perf_counter()
        loaded, problem = [], None
        try:
            loaded = [next(loader) for _ in range(self.feed.accumulate)]
        except UserError as error:
            problem = str(error)
        wait = time.perf_counter() - asked
        halt_together(self.world, self.stop, problem)

        batches = [(images, masks) for images, masks, _ in loaded]
        scale = self.schedule.scale(done)
        if done == self._start and self.world.size > 2:
            # DDP regroups its buckets after one backward pass, which changes the order of sums
            # over three or more ranks. A resumed run has to add in the order of one left alone.
            self.step(batches, scale, rehearsal=True)
        self._seed_dropout(done)
        sizes, result, events = launch(self.step, batches, scale, measure=self._measures(done + 1))
        known = {"step": done + 1, "lr": self.lr * scale, "data_wait_seconds": wait, **sizes}
        indices = [index for *_, column in loaded for index in column.tolist()]
        self._pending.append(LaunchedStep(known, indices, asked, result, events))
        self.history.done += 1

    def _seed_dropout(self, done: int) -> None:
        """From the step's number, so that checkpoints need hold no generator's state."""
        seed = int(np.random.SeedSequence([self.seed, done, self.world.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.step.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _measures(self, number: int) -> bool:
        """The first step compiles and tunes, and in the second DDP regroups its buckets. Later
        steps are measured too, in case the network's needs change.
        """
        first = min(self._start + (2 if self.world.size == 1 else 3), self._end)
        last = number == self._end and number - self._start >= 10
        if number < first:  # unless the run may stop here, with nothing measured
            may_stop = (
                self._validates(number) and 0 < self.patience <= self.history.without_gain + 1
            )
            return may_stop and self.history.best is not None and not self.history.peak_bytes
        return number == first or last or self._validates(number)

    def _validates(self, done: int) -> bool:
        return bool(self.validate_every) and done > 0 and done % self.validate_every == 0

    def _record(self) -> None:
        if not self._pending:
            return
        history, pending, self._pending = self.history, self._pending, []
        records = read_back(pending, self._last_end)
        self._last_end, self._last_step = pending[-1].events[1], records[-1]
        for entry, record in zip(pending, records, strict=True):
            if "peak_bytes" in record:
                history.add_memory(record["peak_bytes"], record["activation_bytes"])
            # Warming up and being measured slow a step. Such steps count only if no others will.
            typical = record["step"] > self._start + 1 and "peak_bytes" not in record
            if typical or (record["step"] == self._end and not history.step_seconds):
                history.add_times(record["step_seconds"], record["data_wait_seconds"])
            if typical and self._pace:
                self._pace.add(record["step_seconds"], record["data_wait_seconds"])
            if self._log:
                self._log.write(record)
            self._count_failure(record, entry.indices)
        # By the clock: a GPU works while the host waits for data, so those two times overlap.
        seconds = time.perf_counter() - pending[0].asked
        rate = self.feed.images_per_step * len(records) / seconds
        loss = records[-1]["loss"]
        self._bar.show(history.done, math.nan if loss is None else loss, rate, history.peak_bytes)

    def _count_failure(self, record: dict[str, Any], indices: list[int]) -> None:
        if record.get("skipped") != "not finite":
            self._failures.clear()
            return
        self.history.skipped += 1
        self._failures.append([index for part in self.world.gather(indices) for index in part])
        self._bar.say(
            f"Step {record['step']} is skipped: its loss or gradient is not finite. "
            f"Samples: {self._names(self._failures[-1])}"
        )
        if len(self._failures) == min(MOST_FAILURES, self.schedule.steps):
            raise UserError(
                f"The loss or its gradient was not finite in {len(self._failures)} steps in a row, "
                f"up to step {record['step']}. Lower optim.lr, use train.precision=fp32, or look "
                f"at these samples: {self._names([i for step in self._failures for i in step])}"
            )

    def _names(self, indices: list[int], most: int = 32) -> str:
        names = [printable(self.feed.name(index)) for index in dict.fromkeys(indices)]
        return ", ".join(names[:most]) + (f" and {len(names) - most} more" * (len(names) > most))

    def _validate_and_save(self) -> None:
        """Comes before each step, so that a resume makes up for a validation that was cut short."""
        history, done = self.history, self.history.done
        if (done == self._end or self._validates(done)) and not history.is_validated():
            self._record()
            self._scorer().validate()
        elif self.checkpoint_every and done % self.checkpoint_every == 0 and done > self._saved:
            self._record()
        else:
            return
        if self.stops_early() and not history.step_seconds and (last := self._last_step):
            history.add_times(last["step_seconds"], last["data_wait_seconds"])  # none was typical
        # One skipped step is chance. More may mean divergence: keep the checkpoints from before.
        if len(self._failures) < 2 or done == self._end or self.stops_early():
            self._save()

    def _scorer(self) -> Scorer:
        return Scorer(
            *(self.step, self.val, self.info, self.world, self.stop, self.history),
            workers=self.feed.workers,
            steps=self._end,
            folder=self.folder,
            label=self.label,
            log=self._log,
            say=self._bar.say,
            monitor=self.monitor,
            patience=self.patience,
            plain_feed=self.plain_feed,
            recalibrate=self.recalibrate,
            keeps_findings=self.keeps_findings,
        )

    def _save(self) -> None:
        def save() -> None:
            assert self._log is not None
            content = {
                "state": self.step.state_dict(),
                "history": asdict(self.history),
                "setting": self.setting,
                "log_lengths": self._log.sync(),
            }
            save_checkpoint(self.folder, self.history.done, content)

        self.world.on_rank_zero(save)
        self._saved = self.history.done

    def _open_log(self, stack: ExitStack) -> None:
        log = RunLog(self.folder, self.label, self.log_lengths, self.listener)
        self._log = stack.enter_context(log)


def launch(
    step: TrainStep, batches: Sequence[Batch], lr_scale: float, *, measure: bool
) -> tuple[dict[str, Any], StepResult, tuple[Any, Any]]:
    """Runs the step between two timing events, and if asked under the memory meter."""
    measure = measure and can_measure(step.device)
    start, end = timing_event(step.device), timing_event(step.device)
    held = [tensor for batch in batches for tensor in batch]
    meter = partial(StepMemory, step.model, step.optimiser, held, average=step.average_tensors)
    with meter() if measure else nullcontext() as memory:
        start.record()
        result = step(batches, lr_scale)
        end.record()
    sizes = {}
    if memory is not None:
        sizes = {"peak_bytes": memory.peak_bytes, "activation_bytes": memory.activation_bytes}
    return sizes, result, (start, end)
