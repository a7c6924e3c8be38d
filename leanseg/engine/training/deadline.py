"""Fits a run into train.time, by counting again and again how many more steps there is time for.

Each step takes an even share of what is left of the learning rate's schedule. So the schedule
only moves forward, and ends with the last step, however the count changes on the way.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from statistics import median_low

from leanseg import clock
from leanseg.config.load import typed_keys
from leanseg.config.schema import BASELINES, Config
from leanseg.engine.training.world import World
from leanseg.errors import UserError

FIRST_STEPS = 3  # made before any count: the first compiles and tunes, and the others are timed
MARGIN, MOST_SLOWDOWN = 1.2, 4  # factors on the time that is kept back. More is a passing stall
REPORT_SECONDS, TWIN_START_SECONDS = 3, 10
VALIDATION_SHARE = TWIN_SHARE = 0.05  # of the time, at most, unless the user asks for them


@dataclass
class Account:
    """A run's use of its time, in seconds. Its fields are part of the checkpoint's format."""

    aim: tuple[float, int] = (0, 0)  # train.time and the most steps
    spent: float = 0
    rest: float = 1  # the share of the schedule that is still to come
    step: float = math.inf
    validation: float = 0  # with its recalibration and checkpoint. 0 until it is timed
    fastest: float = math.inf  # the least that `step` has been since then


class Deadline:
    """Keeps cfg.train.steps at the number that ends in time. All ranks must use it together."""

    def __init__(self, asked: Config, cfg: Config, world: World, twin_steps: int) -> None:
        """`asked` is the config from before each `auto` got a value."""
        self.asked, self.cfg, self.world, self.train = asked, cfg, world, cfg.train
        self.is_open = asked.train.steps == "auto" and not cfg.train.epochs  # steps is a guess
        self.limit = 10**9 if self.is_open else cfg.train.steps
        self.seconds = cfg.train.seconds or 0
        self.twin_steps = twin_steps * (cfg.baseline == "memory" and "inplace" in cfg.bn.name)
        self.spare, self._startup, self._since = math.inf, 0.0, 0.0  # spare: seconds for steps
        self.begin(0, Account())

    def to_save(self) -> Config:
        """The config with `auto` for all that follows the clock, as a resume or repeat needs it."""
        train = replace(self.train, validate_every=self.asked.train.validate_every)
        train.steps = "auto" if self.is_open else self.limit
        optim = replace(self.cfg.optim, warmup_steps=self.asked.optim.warmup_steps)
        return replace(self.cfg, train=train, optim=optim)

    def begin(self, done: int, saved: Account) -> None:
        """Starts after step `done`. A new time or number of steps recomputes the schedule."""
        aim = self.seconds, self.limit
        if saved.aim != aim:
            saved.rest = max(0, 1 - max(saved.spent / self.seconds, done / self.limit))
        self.account, self._earlier = replace(saved, aim=aim), saved.spent
        self._done = self._first = done
        self._times = deque([saved.step], maxlen=7)
        self.train.steps = min(self.limit, max(self.train.steps, done + 100))  # until it is timed
        self.count(done)

    def advance(self, done: int) -> float:
        """Returns how much of the schedule lies before the next step, and takes that step off."""
        rest = self.account.rest
        self.account.rest *= 1 - 1 / (self.train.steps - done)
        return 1 - rest

    def count(self, done: int, *, validated: bool = False, extra: float = 0) -> None:
        """Times the steps or the validation since the last call, and sets the run's length.

        `extra` is the time that a whole validation takes beyond the part that was rehearsed.
        """
        account, now = self.account, self.now()
        if validated:
            account.validation, account.fastest = now - self._since + extra, account.step
        elif self._done == self._first:
            self._startup = now - self._earlier
        elif done > self._done:
            self._times.append((now - self._since) / (done - self._done))
            account.step = median_low(self._times)
        account.fastest = min(account.fastest, account.step)
        self._since, self._done = now, done
        if not account.rest:
            self.train.steps = done
        elif account.validation and account.step < math.inf:
            self._set_length(done, now)
        elif now + REPORT_SECONDS > self.seconds:
            raise self._too_short(now + REPORT_SECONDS)

    def _set_length(self, done: int, now: float) -> None:
        account, every = self.account, self.asked.train.validate_every
        slowdown = min(account.step / account.fastest, MOST_SLOWDOWN)
        validations = 1 if self.cfg.baseline in BASELINES else 2  # an earlier run is scored too
        kept = MARGIN * (slowdown * account.validation * validations + self._twin_seconds())
        kept += REPORT_SECONDS + self.seconds / 1000  # a long run's report has a long log to read
        self.spare = self.seconds - now - kept
        step = account.step + (account.validation / every if every not in ("auto", 0) else 0)
        steps = self.train.steps = min(self.limit, done + max(0, int(self.spare / step)))
        if steps == done <= FIRST_STEPS:
            raise self._too_short(now + kept)
        if steps == done and account.rest > 0.1:
            self.world.say(f"Time is up, with {account.rest:.0%} of the schedule to go.")
        account.rest *= steps > done
        if self.asked.optim.warmup_steps == "auto":
            self.cfg.optim.warmup_steps = min(1000, steps // 20)

    def validates(self, done: int, latest: int) -> bool:
        """Whether a validation before the last is due, and fits. `latest` is the one before it."""
        account, every, steps = self.account, self.asked.train.validate_every, self.train.steps
        if every == "auto":
            gap = max(100, steps / 10, account.validation / account.step / VALIDATION_SHARE)
            every = done if done - latest >= gap and steps - done >= gap / 2 else 0
        return bool(every and done) and done % every == 0 and self.spare > 2 * account.validation

    def leaves_out_twin(self) -> bool:
        """Whether the default baseline has to go, once the run has ended."""
        needed, left = self._twin_seconds(), self.seconds - self.now()
        fits = "baseline" in typed_keys(self.cfg) or 0 < needed < left
        return bool(self.twin_steps) and not fits

    def _twin_seconds(self) -> float:
        seconds = max(self._startup, TWIN_START_SECONDS) + self.twin_steps * self.account.step
        is_wanted = "baseline" in typed_keys(self.cfg) or seconds < TWIN_SHARE * self.seconds
        return seconds if self.twin_steps and is_wanted else 0

    def now(self) -> float:
        """Reads rank 0's clock. All else follows from it, so the ranks agree."""
        self.account.spent = self._earlier + self.world.on_rank_zero(clock.elapsed)
        return self.account.spent

    def _too_short(self, needed: float) -> UserError:
        return UserError(
            f"train.time={self.train.time} leaves no time to train: it takes {needed:.0f} s or "
            f"more to start, validate and report. Try train.time={math.ceil(needed / 20)}m."
        )
