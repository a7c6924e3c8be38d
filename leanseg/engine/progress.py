"""The progress bar. Where the output is a file, it is a plain line now and then."""

import sys
import time
from typing import Self

from tqdm import tqdm

from leanseg.engine.sizes import format_size

LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
LINE_EVERY = 30.0  # seconds


class ProgressBar:
    def __init__(self, label: str, done: int, steps: int, *, visible: bool) -> None:
        self.label, self.first, self.steps, self.visible = label, done, steps, visible
        self.started = time.monotonic()
        self.next_line = self.started + LINE_EVERY / 10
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
        elif (now := time.monotonic()) >= self.next_line or done == self.steps:
            self.next_line = now + LINE_EVERY
            left = (now - self.started) / (done - self.first) * (self.steps - done)
            self.say(f"{self.label} {done}/{self.steps}: {text}, {tqdm.format_interval(left)} left")

    def say(self, line: str) -> None:
        if self.visible:
            self.bar.write(line)
