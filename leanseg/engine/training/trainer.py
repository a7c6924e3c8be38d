"""The training loop: for each step it loads, updates, logs, validates and saves."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from leanseg.config.given import Callback
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.memory.measure import StepMemory
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.records.checkpoints import save_checkpoint
from leanseg.engine.records.final_table import why_stopped
from leanseg.engine.records.log import RunLog
from leanseg.engine.records.summary import History, Summary
from leanseg.engine.training import resume
from leanseg.engine.training.deadline import FIRST_STEPS, Account, Deadline
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.loader_settings import LoaderSettings
from leanseg.engine.training.model import load_first_weights, make_model, model_info, model_spec
from leanseg.engine.training.optimiser import lr_scale
from leanseg.engine.training.progress import ProgressBar
from leanseg.engine.training.scorer import Scorer
from leanseg.engine.training.step import TrainStep, make_step
from leanseg.engine.training.stopping import Halt, calling, halting_together
from leanseg.engine.training.timing import LaunchedStep, read_back, timing_event
from leanseg.engine.training.world import RunContext
from leanseg.errors import UserError
from leanseg.models.external.marks import trained_at
from leanseg.models.external.stretch import require_in_place
from leanseg.sizes import format_size
from leanseg.wording import printable, some

READ_EVERY = {"cpu": 1, "cuda": 5}  # steps between two waits for the device
MOST_FAILURES = 10  # steps in a row that may be skipped


@dataclass
class Trainer:
    """Trains one model: `build` makes its parts from the config, and `fit` runs the loop."""

    cfg: Config  # with a value in the place of every `auto`
    context: RunContext
    step: TrainStep
    loader: Loader
    scorer: Scorer
    setting: resume.Setting  # saved with each checkpoint, for a resume to compare
    loader_settings: LoaderSettings | None = None  # watches the loader's speed
    callbacks: Sequence[Callback] = ()
    deadline: Deadline | None = None  # for train.time. It changes cfg.train.steps on the way

    def __post_init__(self) -> None:
        self.folder, self.world, self.stop = self.context
        self.label, self.history = self.cfg.bn.name, History()
        self._log: RunLog | None = None  # rank 0's alone
        self._log_lengths: dict[str, int] = {}
        self._pending: list[LaunchedStep] = []
        self._failures: list[list[int]] = []  # the samples of the latest steps that failed in a row
        self._last_times: tuple[float, float] | None = None  # a step and its wait, in seconds
        self._has_old_costs = False  # its memory and time were measured with other settings

    @classmethod
    def build(
        cls,
        cfg: Config,
        data_set: DataSet,
        context: RunContext,
        say: resume.Say = print,
        twin_of: Path | None = None,  # the run whose normalisation it shares
        deadline: Deadline | None = None,
    ) -> Self:
        """Makes a trainer with the run's first weights, or with those of its last checkpoint."""
        device, (folder, world, _) = pick_device(cfg), context
        torch.backends.cudnn.benchmark = True  # crops have one size
        _seed(cfg.seed, device)
        model = make_model(cfg, model_spec(cfg, data_set))
        if not (cfg.resume or twin_of):  # a run that exists goes on as it began
            require_in_place(model)

        # Rank 0 alone reads the weights. The others need no files of it, and none can disagree.
        checkpoint = world.on_rank_zero(lambda: resume.starting_checkpoint(cfg, folder, say))
        if checkpoint:
            mean, std = (tuple(checkpoint["setting"][key]) for key in ("mean", "std"))
        else:
            load = partial(load_first_weights, cfg, model, data_set, twin_of, say)
            mean, std = world.on_rank_zero(load)
        data_set = replace(data_set, mean=mean, std=std)
        setting = resume.setting_of(cfg, data_set, device, world.size)
        if checkpoint:
            resume.check_changes(checkpoint, setting, cfg, say)

        loading = LoaderSettings(cfg, data_set, device, world)  # pads crops with that mean
        step = make_step(cfg, model, data_set, device, world.size)
        step.share_statistics()  # DDP has shared the weights
        info, loader = model_info(cfg, model, data_set), loading.loader
        scorer = Scorer(cfg, context, step, data_set.val, info, loader)
        scorer.groups = data_set.groups
        scorer.keeps_findings = loading.advises = not twin_of  # its run reports and warns
        callbacks = cfg.given.callbacks if cfg.given and not twin_of else ()
        trainer = cls(cfg, context, step, loader, scorer, setting, loading, callbacks, deadline)
        if deadline and checkpoint:
            deadline.begin(checkpoint["history"]["done"], Account(**checkpoint.get("time", {})))
        if checkpoint:
            trainer.restore(checkpoint, say)
        trained_at(model, info.crop)
        return trainer

    def restore(self, checkpoint: resume.Checkpoint, say: resume.Say = print) -> None:
        """Loads a checkpoint. All ranks must call it together."""
        self.step.load_state_dict(checkpoint["state"])
        self.history = history = History(**checkpoint["history"])
        self._log_lengths = checkpoint["log_lengths"]
        if history.best:  # or else the first validation replaces whatever is there
            self.scorer.read_saved(history.best)
        if checkpoint["setting"].get("costs") != self.setting.get("costs"):
            self._has_old_costs = history.has_ended(self.cfg.train)
            if self._has_old_costs:
                say("No step is left, so the run's memory and time are those of its old settings.")
            else:
                history.peak_bytes = history.activation_bytes = None
                history.step_seconds, history.wait_seconds = [], []
        say(f"Resuming after step {history.done} of {self.cfg.train.steps}.")

    def fit(self, trial: int | None = None) -> History:
        """Trains to the end, or until it stops early. A `trial` only measures that many steps."""
        cfg, history, device = self.cfg, self.history, self.step.device
        self._start, self._saved, self._trial = history.done, history.done, trial
        self._last_event = timing_event(device)
        self._bar = ProgressBar(self.label, history.done, self._end, self.world)
        most = self.deadline.limit if self.deadline else self._end
        batches = self.loader.batches(history.done, most, pinned=device.type == "cuda")
        with calling(self.callbacks, self.stop) as listener, ExitStack() as stack:

            def open_log() -> None:
                log = RunLog(self.folder, self.label, self._log_lengths, listener)
                self._log = stack.enter_context(log)

            stack.callback(self._bar.close)
            self.world.on_rank_zero(open_log)
            stack.callback(batches.close)
            try:
                if not trial and self.scorer.score_again(history, self._log):
                    self._save()
                while True:
                    if not trial:  # first, so that a resume makes up for one that was cut short
                        self._validate_and_save()
                    if history.done == self._end or history.stops_early(cfg.train):
                        break
                    self._train_step(batches)
                    if history.done % READ_EVERY[device.type] == 0 or history.done == self._end:
                        self._record()
                    self._keep_time()
            except Halt as halt:
                self._record()
                if not trial and history.done > self._saved:
                    self._save()
                raise halt.reason(history.done) from None
        if self.loader_settings:
            self.loader_settings.advise()
        if history.stops_early(cfg.train):
            done, count = history.done, history.without_gain
            self.world.say(why_stopped(self.label, done, self._end, self.scorer.monitor, count))
            if done == self._start:
                self.world.say(f"To train it further, set train.patience above {count}, or to 0.")
        return history

    def summary(self) -> Summary:
        """Returns the run's results and settings, as summary.json holds them."""
        cfg, train = self.cfg, self.cfg.train
        return self.history.summary(self.scorer.monitor) | {
            "stopped_early": self.history.stops_early(train),
            "planned_steps": train.steps,
            "ema": train.ema,
            "backend": layer_backend(cfg),
            "bn": cfg.bn.name,
            "device": self.step.device.type,
            "precision": train.precision,
            "recompute": cfg.memory.recompute,
            "batch": cfg.data.batch,
            "crop": list(self.scorer.info.crop),
            "ranks": self.world.size,
            "seed": cfg.seed,
            **({"old_costs": True} if self._has_old_costs else {}),
        }

    @property
    def _end(self) -> int:
        return int(self._trial or self.cfg.train.steps)

    def _keep_time(self) -> None:
        """Counts the steps that train.time leaves, whenever the device has caught up."""
        deadline, done = self.deadline, self.history.done
        if deadline and not (self._pending and deadline.account.validation):
            self._record()
            deadline.count(done)
            if self._start + FIRST_STEPS == done < self._end and not deadline.account.validation:
                rest = max(self.world.gather(self.scorer.rehearse()))
                self._save()
                deadline.count(done, validated=True, extra=rest)
            self._bar.resize(self._end)

    def _train_step(self, upcoming: Iterator[Any]) -> None:
        """Loads a step's batches and launches it. `_record` reads its results later."""
        cfg, step, done, asked = self.cfg, self.step, self.history.done, time.perf_counter()
        with halting_together(self.context):
            loaded = [next(upcoming) for _ in range(self.loader.accumulate)]
            wait = time.perf_counter() - asked
        batches = [(images, masks) for images, masks, _ in loaded]
        progress = self.deadline.advance(done) if self.deadline else None
        scale = lr_scale(cfg.optim, cfg.train.steps, done, progress)
        if done == self._start and self.world.size > 2:
            # DDP regroups its buckets after one backward pass, which changes the order of sums
            # over three or more ranks. A resumed run has to add in the order of one left alone.
            step(batches, scale, dry_run=True)
        # Dropout follows from the step's number, so that checkpoints hold no generator's state.
        seeds = np.random.SeedSequence([cfg.seed, done, self.world.rank])
        _seed(int(seeds.generate_state(1)[0]), step.device)

        memory, held = None, [tensor for batch in batches for tensor in batch]
        if self._measures(done + 1) and can_measure(step.device):
            memory = StepMemory(step.model, step.optimiser, held, average=step.average_tensors)
        with memory or nullcontext():
            start = timing_event(step.device)
            result = step(batches, scale)
            events = self._last_event, start, timing_event(step.device)

        known = {"step": done + 1, "lr": cfg.optim.lr * scale, "data_wait_seconds": wait}
        if memory:
            known |= {"peak_bytes": memory.peak_bytes, "activation_bytes": memory.activation_bytes}
            self.history.add_memory(memory.peak_bytes, memory.activation_bytes)
        indices = [index for *_, column in loaded for index in column.tolist()]
        self._pending.append(LaunchedStep(known, indices, result, events))
        self.history.done, self._last_event = done + 1, events[-1]

    def _measures(self, number: int) -> bool:
        """Whether to measure this step's memory.

        The first step compiles and tunes, and in the second DDP regroups its buckets. Later
        steps are measured too, in case the network's needs change.
        """
        first = min(self._start + (2 if self.world.size == 1 else 3), self._end)
        if number < first:  # unless train.patience may stop the run here, with nothing measured
            may_stop = self.cfg.train.patience and self.history.best and self._validates(number)
            return bool(may_stop) and not self.history.peak_bytes
        is_last = number == self._end and number - self._start >= 10
        return number == first or is_last or self._validates(number)

    def _validates(self, done: int) -> bool:
        if self.deadline:
            return self.deadline.validates(done, (self.history.latest or {}).get("val_step", 0))
        every = self.cfg.train.validate_every
        return bool(every) and done > 0 and done % every == 0

    def _record(self) -> None:
        """Waits for the launched steps, and logs their results."""
        history, pending, self._pending = self.history, self._pending, []
        if not pending:
            return
        for launched, record in zip(pending, read_back(pending), strict=True):
            times = self._last_times = record["step_seconds"], record["data_wait_seconds"]
            # Warming up and being measured slow a step. Such steps count only if no others will.
            is_typical = record["step"] > self._start + 1 and "peak_bytes" not in record
            if is_typical or (record["step"] == self._end and not history.step_seconds):
                history.add_times(*times)
            if is_typical and self.loader_settings:
                self.loader_settings.observe(*times, steps_left=self._end - history.done)
            if self._log:
                self._log.write(record)
            if record.get("skipped") == "not finite":
                self._count_failure(record["step"], launched.indices)
            else:
                self._failures.clear()
        loss, rate = record["loss"], self.loader.images_per_step / sum(times)
        text = f"loss {math.nan if loss is None else loss:.3f}, {rate:.1f} images/s"
        peak = f", peak {format_size(history.peak_bytes)}" if history.peak_bytes else ""
        self._bar.show(history.done, text + peak)

    def _count_failure(self, number: int, indices: list[int]) -> None:
        """Names the samples of a skipped step, and ends the run after too many in a row."""

        def names(steps: list[list[int]]) -> str:
            indices = dict.fromkeys(index for step in steps for index in step)
            return printable(some([self.loader.name(index) for index in indices], 32))

        self.history.skipped += 1
        self._failures.append([index for part in self.world.gather(indices) for index in part])
        why = "its loss or gradient is not finite"
        self.world.say(f"Step {number} is skipped: {why}. Samples: {names(self._failures[-1:])}")
        if len(self._failures) == min(MOST_FAILURES, self.cfg.train.steps):
            raise UserError(
                f"The loss or its gradient was not finite in {len(self._failures)} steps in a row, "
                f"up to step {number}. Lower optim.lr, use train.precision=fp32, or look at these "
                f"samples: {names(self._failures)}"
            )

    def _validate_and_save(self) -> None:
        """Validates and saves a checkpoint, if either is due."""
        history, train, done = self.history, self.cfg.train, self.history.done
        validates = (done == self._end or self._validates(done)) and not history.is_validated()
        saves = train.checkpoint_every and done % train.checkpoint_every == 0 and done > self._saved
        if not (validates or saves):
            return
        self._record()
        if validates:
            self.scorer.validate(history, self._log)
        if history.stops_early(train) and not history.step_seconds and self._last_times:
            history.add_times(*self._last_times)  # no step was typical
        # One skipped step is chance. More may mean divergence: keep the checkpoints from before.
        if len(self._failures) < 2 or history.has_ended(train):
            self._save()
        if validates and self.deadline:
            self.deadline.count(done, validated=True)

    def _save(self) -> None:
        def save() -> None:
            assert self._log is not None
            content = {"state": self.step.state_dict(), "history": asdict(self.history)}
            content |= {"setting": self.setting, "log_lengths": self._log.sync()}
            content |= {"time": asdict(self.deadline.account)} if self.deadline else {}
            save_checkpoint(self.folder, self.history.done, content)

        if self.deadline:
            self.deadline.now()  # the checkpoint has the time spent
        self.world.on_rank_zero(save)
        self._saved = self.history.done


def _seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
