"""What `convert` did to each norm, and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Pattern(NamedTuple):
    """The operations that one layer fuses: then(activation(norm(x) + residual))."""

    activation: str = "identity"
    activation_param: float = 0.0
    residual: bool = False
    then: str = ""  # an in-place activation that cannot be inverted, run out of place instead

    def __str__(self) -> str:
        activation = "" if self.activation == "identity" else self.activation
        parts = ["norm", "add" if self.residual else "", activation]
        return " + ".join(filter(None, parts)) + (f", before {self.then}" if self.then else "")


@dataclass(frozen=True)
class ConversionReport:
    """The fields are keyed by the norms' names in `named_modules()`."""

    converted: dict[str, str]  # the pattern
    left_alone: dict[str, str]  # the reason
    exact_zeros: dict[str, str] = field(default_factory=dict)  # why a converted ReLU needs them

    def __str__(self) -> str:
        total = len(self.converted) + len(self.left_alone)
        lines = [f"{len(self.converted)} of {total} batch norms converted"]
        lines += [f"{n:5}  {text}" for text, n in Counter(self.converted.values()).most_common()]
        by_reason = defaultdict(list)
        for name, reason in self.left_alone.items():
            by_reason[reason].append(name)
        if by_reason:
            lines.append(f"{len(self.left_alone)} left alone")
        for reason, names in by_reason.items():
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            lines += [f"{len(names):5}  {reason}", f"       {listed}"]
        return "\n".join(lines)
