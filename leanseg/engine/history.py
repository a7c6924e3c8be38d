"""What a run carries from one process to the next, beside its tensors."""

from dataclasses import dataclass, field
from typing import Any

TIMES_KEPT = 1000


@dataclass
class History:
    """Its fields are part of the checkpoint's format."""

    done: int = 0
    latest: dict[str, Any] | None = None  # the records of two validations
    best: dict[str, Any] | None = None
    skipped: int = 0
    peak_bytes: int | None = None
    activation_bytes: int | None = None
    step_seconds: list[float] = field(default_factory=list)
    wait_seconds: list[float] = field(default_factory=list)

    def add_memory(self, peak_bytes: int, activation_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)
        self.activation_bytes = max(self.activation_bytes or 0, activation_bytes)

    def add_times(self, step_seconds: float, wait_seconds: float) -> None:
        self.step_seconds.append(step_seconds)
        self.wait_seconds.append(wait_seconds)
        del self.step_seconds[:-TIMES_KEPT], self.wait_seconds[:-TIMES_KEPT]

    def forget_costs(self) -> None:
        self.peak_bytes = self.activation_bytes = None
        self.step_seconds, self.wait_seconds = [], []
