"""The progress bar. Where the output is a file, it is a plain line now and then."""

import sys
import time

from tqdm import tqdm

from leanseg.engine.training.world import World

LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
LINE_EVERY = 30.0  # seconds


class ProgressBar:
    """Shows on rank 0 how far a run has come, and how long it has left."""

    def __init__(self, label: str, done: int, steps: int, world: World) -> None:
        self.label, self.steps, self.world = label, steps, world
        self.first: tuple[int, float] | None = None  # a step, and the time at its end
        self.next_line = time.monotonic() + LINE_EVERY / 10
        hidden = not (world.is_first and sys.stderr.isatty() and done < steps)
        self.bar = tqdm(
            desc=label,
            initial=done,
            total=steps,
            disable=hidden,
            bar_format=LAYOUT,
            smoothing=0.05,
            dynamic_ncols=True,
        )
        self.close = self.bar.close

    def resize(self, steps: int) -> None:
        self.steps = self.bar.total = steps

    def show(self, done: int, text: str) -> None:
        if not self.bar.disable:
            self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(done - self.bar.n)
            return
        now = time.monotonic()
        # The first step builds kernels and starts workers, so the time left is reckoned without it.
        first, since = self.first = self.first or (done, now)
        if first < done < self.steps and now >= self.next_line:
            left = (now - since) / (done - first) * (self.steps - done)
            text += f", {tqdm.format_interval(left)} left"
        elif done < self.steps:
            return
        self.next_line = now + LINE_EVERY
        self.world.say(f"{self.label} {done}/{self.steps}: {text}")
