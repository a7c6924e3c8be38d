"""The progress bar. Where the output is a file, it is a plain line now and then."""

import sys
import time
from typing import Self

from tqdm import tqdm

from leanseg.sizes import format_size

LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
LINE_EVERY = 30.0  # seconds


class ProgressBar:
    def __init__(self, label: str, done: int, steps: int, *, visible: bool) -> None:
        self.label, self.steps, self.visible = label, steps, visible
        self.first: tuple[int, float] | None = None  # a step, and the time at its end
        self.next_line = time.monotonic() + LINE_EVERY / 10
        self.bar = tqdm(
            desc=label,
            initial=done,
            total=steps,
            bar_format=LAYOUT,
            smoothing=0.05,
            dynamic_ncols=True,
            disable=not (visible and sys.stderr.isatty() and done < steps),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def show(self, done: int, loss: float, images_a_second: float, peak_bytes: int | None) -> None:
        text = f"loss {loss:.3f}, {images_a_second:.1f} images/s"
        if peak_bytes:
            text += f", peak {format_size(peak_bytes)}"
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
        self.say(f"{self.label} {done}/{self.steps}: {text}")

    def say(self, line: str) -> None:
        if self.visible:
            self.bar.write(line)
