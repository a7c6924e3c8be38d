"""The training loop: step, log, validate, save; and stop in good order when it has to."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from leanseg.config.schema import Config
from leanseg.data.io.text import printable
from leanseg.data.source import DataSet, Source
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.memory.measure import StepMemory
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.records.best import BestWeights, read_best
from leanseg.engine.records.checkpoints import save_checkpoint
from leanseg.engine.records.final_table import why_stopped
from leanseg.engine.records.log import Listener, RunLog
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import History, Summary, summarise
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.callbacks import calling
from leanseg.engine.training.first_weights import load_first_weights
from leanseg.engine.training.halt import Halt, halt_together
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.loader_monitor import LoaderMonitor
from leanseg.engine.training.loader_settings import LoaderSettings
from leanseg.engine.training.model import conversion_notes, make_model, model_info, model_spec
from leanseg.engine.training.optimiser import LrSchedule
from leanseg.engine.training.progress import ProgressBar
from leanseg.engine.training.resume import Setting, check_changes, setting_of, starting_checkpoint
from leanseg.engine.training.scorer import Scorer, checked_monitor, idle_patience
from leanseg.engine.training.step import Batch, TrainStep, make_step
from leanseg.engine.training.timing import LaunchedStep, read_back, timing_event
from leanseg.engine.training.world import RunContext
from leanseg.errors import UserError
from leanseg.models.external.marks import trained_at
from leanseg.models.external.stretch import require_in_place

READ_EVERY = {"cpu": 1, "cuda": 5}  # steps between two waits for the device
MOST_FAILURES = 10  # steps in a row that may be skipped


@dataclass
class Trainer:
    """Trains one model: `build` makes its parts from the config, and `fit` runs the loop."""

    cfg: Config  # with a value in the place of every `auto`
    context: RunContext
    step: TrainStep
    loader: Loader
    val: Source
    info: ModelInfo
    setting: Setting  # saved with each checkpoint, for a resume to compare
    loader_settings: LoaderSettings | None = None  # what can be done about a slow loader
    plain_loader: Loader | None = None  # see Scorer
    is_twin: bool = False  # it has no report and no callbacks, and repeats no advice

    def __post_init__(self) -> None:
        train, optim = self.cfg.train, self.cfg.optim
        self.folder, self.world, self.stop = self.context
        self.label = self.cfg.bn.name
        self.schedule = LrSchedule(train.steps, optim.warmup_steps, optim.power, optim.schedule)
        self.monitor = Monitor.among(self.info.classes, train.monitor)
        self.history = History()
        self._log_lengths: dict[str, int] = {}
        self._best_weights: BestWeights | None = None  # of a resumed run, until they are scored
        self._has_old_costs = False  # its memory and time were measured with other settings

    @classmethod
    def build(
        cls,
        cfg: Config,
        data_set: DataSet,
        context: RunContext,
        say: Callable[[str], None] = print,
        twin_of: Path | None = None,  # the run whose normalisation it shares
    ) -> Self:
        """Makes a trainer with the run's first weights, or with those of its last checkpoint."""
        device, world = pick_device(cfg), context.world
        world.on_rank_zero(lambda: checked_monitor(cfg.train.monitor, data_set))
        torch.backends.cudnn.benchmark = True  # crops have one size
        _seed(cfg.seed, device)
        model = make_model(cfg, model_spec(cfg, data_set))
        if not (cfg.resume or twin_of):  # a run that exists goes on as it began
            require_in_place(model)

        # Rank 0 alone reads the weights. The others need no files of it, and none can disagree.
        checkpoint = world.on_rank_zero(lambda: starting_checkpoint(cfg, context.folder, say))
        if checkpoint:
            mean, std = (tuple(checkpoint["setting"][key]) for key in ("mean", "std"))
        else:
            mean, std = world.on_rank_zero(
                lambda: load_first_weights(cfg, model, data_set, twin_of, say)
            )
        data_set = replace(data_set, mean=mean, std=std)
        setting = setting_of(cfg, data_set, device, world.size)
        if checkpoint:
            check_changes(checkpoint["setting"], setting, checkpoint["history"]["done"], say)

        loader_settings = LoaderSettings(cfg, data_set, device, world)  # pads crops with that mean
        step = make_step(cfg, model, data_set, device, distributed=world.size > 1)
        step.share_statistics()  # DDP has shared the weights
        trainer = cls(
            cfg,
            context,
            step,
            loader_settings.loader,
            data_set.val,
            model_info(cfg, model, data_set),
            setting,
            loader_settings,
            loader_settings.plain_loader(cfg.seed),
            is_twin=twin_of is not None,
        )
        if checkpoint:
            trainer.restore(checkpoint, say)
        trained_at(model, trainer.info.crop)
        for note in filter(None, (conversion_notes(model), idle_patience(cfg.train))):
            say(f"Note:    {note}")
        return trainer

    def restore(self, checkpoint: dict[str, Any], say: Callable[[str], None] = print) -> None:
        """Loads a checkpoint. All ranks must call it together."""
        self.step.load_state_dict(checkpoint["state"])
        self.history = history = History(**checkpoint["history"])
        self._log_lengths = checkpoint["log_lengths"]
        if best := history.best:  # or else the first validation replaces whatever is there
            self._best_weights = self.world.on_rank_zero(
                lambda: read_best(self.folder, self.info, best, self.monitor)
            )
        if checkpoint["setting"].get("costs") != self.setting.get("costs"):
            if history.done < self.schedule.steps and not self.stops_early():
                history.forget_costs()
            else:
                self._has_old_costs = True
                say("No step is left, so the run's memory and time are those of its old settings.")
        say(f"Resuming after step {history.done} of {self.schedule.steps}.")

    def stops_early(self) -> bool:
        return self.history.stops_early(self.cfg.train)

    def summary(self) -> Summary:
        """Returns the run's results and settings, as summary.json holds them."""
        cfg, train = self.cfg, self.cfg.train
        summary = summarise(
            self.history,
            # A twin that only measured its step has no scores, and so no classes to look among.
            self.monitor if self.history.best else Monitor(train.monitor),
            stopped_early=self.stops_early(),
            planned_steps=train.steps,
            ema=train.ema,
            backend=layer_backend(cfg),
            bn=cfg.bn.name,
            device=self.step.device.type,
            precision=train.precision,
            recompute=cfg.memory.recompute,
            batch=cfg.data.batch,
            crop=list(self.info.crop),
            ranks=self.world.size,
            seed=cfg.seed,
        )
        return summary | {"old_costs": True} if self._has_old_costs else summary

    def fit(self, trial: int | None = None) -> History:
        """Trains to the end, or until it stops early. A `trial` only measures that many steps."""
        history, self._end = self.history, trial or self.schedule.steps
        self._start = self._saved = history.done
        self._pending: list[LaunchedStep] = []
        self._failures: deque[list[int]] = deque(maxlen=MOST_FAILURES)
        self._last_end: Any = None  # the timing event at the end of the latest step that was read
        self._last_step: dict[str, Any] | None = None  # and that step's record
        kind = self.step.device.type
        with ExitStack() as stack:
            self._open(stack)
            batches = self._batches(stack)
            try:
                if not trial and self._scorer.score_again(self._best_weights):
                    self._save()
                self._best_weights = None
                while True:
                    if not trial:
                        self._validate_and_save()
                    if history.done == self._end or self.stops_early():
                        self._finish()
                        return history
                    monitor, left = self._loader_monitor, self._end - history.done
                    if monitor and (faster := monitor.faster_loader(left)):
                        batches.close()
                        self.loader = faster
                        batches = self._batches(stack)
                    self._train_step(batches)
                    if history.done % READ_EVERY[kind] == 0 or history.done == self._end:
                        self._record()
            except Halt as halt:
                self._record()
                if not trial and history.done > self._saved:
                    self._save()
                raise halt.reason(history.done) from None

    def _open(self, stack: ExitStack) -> None:
        """Opens the log and the progress bar, and makes the parts that write to them."""
        callbacks = self.cfg.given.callbacks if self.cfg.given and not self.is_twin else ()
        listener = stack.enter_context(calling(callbacks, self.stop))
        self._log: RunLog | None = None  # rank 0's alone
        self.world.on_rank_zero(lambda: self._open_log(stack, listener))
        self._bar = stack.enter_context(
            ProgressBar(self.label, self.history.done, self._end, visible=self.world.is_first)
        )
        self._loader_monitor = self.loader_settings and LoaderMonitor(
            self.loader_settings, self.world, self._bar.say, advises=not self.is_twin
        )
        self._scorer = Scorer(
            self.cfg.train,
            self.context,
            self.step,
            self.val,
            self.info,
            self.history,
            workers=self.loader.workers,
            label=self.label,
            log=self._log,
            say=self._bar.say,
            plain_loader=self.plain_loader,
            keeps_findings=not self.is_twin,
        )

    def _finish(self) -> None:
        if self._loader_monitor:
            self._loader_monitor.advise()
        if self.stops_early():
            done, count = self.history.done, self.history.without_gain
            self._bar.say(why_stopped(self.label, done, self._end, self.monitor, count))
            if done == self._start:
                self._bar.say(f"To train it further, set train.patience above {count}, or to 0.")

    def _batches(self, stack: ExitStack) -> Generator[Any]:
        pinned = self.step.device.type == "cuda"
        batches = self.loader.batches(self.history.done, self._end, pinned=pinned)
        return stack.enter_context(closing(batches))

    def _train_step(self, upcoming: Iterator[Any]) -> None:
        """Loads a step's batches and launches it. `_record` reads its results later."""
        done, device, asked = self.history.done, self.step.device, time.perf_counter()
        loaded, problem = [], None
        try:
            loaded = [next(upcoming) for _ in range(self.loader.accumulate)]
        except UserError as error:
            problem = str(error)
        wait = time.perf_counter() - asked
        halt_together(self.world, self.stop, problem)

        batches = [(images, masks) for images, masks, _ in loaded]
        scale = self.schedule.scale(done)
        if done == self._start and self.world.size > 2:
            # DDP regroups its buckets after one backward pass, which changes the order of sums
            # over three or more ranks. A resumed run has to add in the order of one left alone.
            self.step(batches, scale, dry_run=True)
        # Dropout follows from the step's number, so that checkpoints hold no generator's state.
        seeds = np.random.SeedSequence([self.cfg.seed, done, self.world.rank])
        _seed(int(seeds.generate_state(1)[0]), device)

        measures = self._measures(done + 1) and can_measure(device)
        start, end = timing_event(device), timing_event(device)
        with self._measured(batches) if measures else nullcontext() as memory:
            start.record()
            result = self.step(batches, scale)
            end.record()

        known = {"step": done + 1, "lr": self.cfg.optim.lr * scale, "data_wait_seconds": wait}
        if memory is not None:
            known |= {"peak_bytes": memory.peak_bytes, "activation_bytes": memory.activation_bytes}
        indices = [index for *_, column in loaded for index in column.tolist()]
        self._pending.append(LaunchedStep(known, indices, asked, result, (start, end)))
        self.history.done += 1

    def _measures(self, number: int) -> bool:
        """Whether to measure this step's memory.

        The first step compiles and tunes, and in the second DDP regroups its buckets. Later
        steps are measured too, in case the network's needs change.
        """
        first = min(self._start + (2 if self.world.size == 1 else 3), self._end)
        last = number == self._end and number - self._start >= 10
        if number < first:  # unless the run may stop here, with nothing measured
            patience = self.cfg.train.patience or 0
            may_stop = self._validates(number) and 0 < patience <= self.history.without_gain + 1
            return may_stop and self.history.best is not None and not self.history.peak_bytes
        return number == first or last or self._validates(number)

    def _validates(self, done: int) -> bool:
        every = self.cfg.train.validate_every
        return bool(every) and done > 0 and done % every == 0

    def _record(self) -> None:
        """Waits for the launched steps, and logs their results."""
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
            if typical and self._loader_monitor:
                self._loader_monitor.add(record["step_seconds"], record["data_wait_seconds"])
            if self._log:
                self._log.write(record)
            self._count_failure(record, entry.indices)
        # By the clock: a GPU works while the host waits for data, so those two times overlap.
        seconds = time.perf_counter() - pending[0].asked
        rate = self.loader.images_per_step * len(records) / seconds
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
        names = [printable(self.loader.name(index)) for index in dict.fromkeys(indices)]
        return ", ".join(names[:most]) + (f" and {len(names) - most} more" * (len(names) > most))

    def _validate_and_save(self) -> None:
        """Validates and saves a checkpoint, if either is due.

        It comes before each step, so that a resume makes up for a validation that was cut short.
        """
        history, done, every = self.history, self.history.done, self.cfg.train.checkpoint_every
        if (done == self._end or self._validates(done)) and not history.is_validated():
            self._record()
            self._scorer.validate()
        elif every and done % every == 0 and done > self._saved:
            self._record()
        else:
            return
        if self.stops_early() and not history.step_seconds and (last := self._last_step):
            history.add_times(last["step_seconds"], last["data_wait_seconds"])  # none was typical
        # One skipped step is chance. More may mean divergence: keep the checkpoints from before.
        if len(self._failures) < 2 or done == self._end or self.stops_early():
            self._save()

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

    def _open_log(self, stack: ExitStack, listener: Listener) -> None:
        log = RunLog(self.folder, self.label, self._log_lengths, listener)
        self._log = stack.enter_context(log)

    def _measured(self, batches: Sequence[Batch]) -> StepMemory:
        step, held = self.step, [tensor for batch in batches for tensor in batch]
        return StepMemory(step.model, step.optimiser, held, average=step.average_tensors)


def _seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
