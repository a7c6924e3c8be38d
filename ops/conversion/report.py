"""Which of a model's batch norms `convert` has seen."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ConversionReport:
    """A model's batch norms, by their names in `named_modules()`. Print it for a summary."""

    converted: dict[str, str]  # each one's class
    left_alone: dict[str, str]  # the reason
    exact_zeros: dict[str, str] = field(default_factory=dict)  # empty: no ReLU needs special care

    def __str__(self) -> str:
        total = len(self.converted) + len(self.left_alone)
        text = f"{len(self.converted)} of {total} batch norms converted"
        for reason in dict.fromkeys(self.left_alone.values()):
            names = [name for name, own in self.left_alone.items() if own == reason]
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            text += f"\n{len(names)} left alone, because {reason}: {listed}"
        return text
