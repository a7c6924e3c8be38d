"""A run against its baseline, in words that claim only what was measured."""

from typing import NamedTuple

from leanseg.config.schema import BASELINES, Config
from leanseg.engine.records.summary import Summary
from leanseg.sizes import format_size

ADVICE = "baseline=memory measures a twin with standard batch norm, and baseline=train trains it."


class Verdict(NamedTuple):
    headline: str
    details: list[str]


def verdict(summary: Summary, cfg: Config, failure: str | None = None) -> Verdict:
    """`failure` is why the baseline gave no result."""
    other = summary.get("baseline")
    headline, details = _against(summary, other, cfg) if other else _alone(summary, cfg, failure)
    if summary.get("old_costs"):
        details.append(
            "The settings were changed after the last step. So this run's memory and time are "
            "those of its old settings, and may not be comparable with the baseline's."
        )
    elif cfg.resume:
        details.append(
            "This run was resumed. If a setting was changed then, its scores come from both the "
            "old and the new one."
        )
    return Verdict(headline, details)


def _alone(summary: Summary, cfg: Config, failure: str | None) -> Verdict:
    if cfg.baseline == "none":
        return Verdict(
            "This run was not compared with a baseline.", [f"It has baseline=none. {ADVICE}"]
        )
    if cfg.baseline in BASELINES and cfg.bn.name.startswith("standard"):
        details = ["With bn=inplace, a run is compared with a twin that has standard batch norm."]
        return Verdict("This run has standard batch norm, so it has no twin.", details)
    cause = failure or "It was stopped, or is still running. Resume the run to finish it."
    return Verdict("The run is complete, but its baseline has not finished.", [cause])


def _against(ours: Summary, other: Summary, cfg: Config) -> Verdict:
    is_twin = cfg.baseline in BASELINES
    rival = "its twin with standard batch norm" if is_twin else "the earlier run"
    details = [
        "The twin is the same run with only the norm changed."
        if is_twin
        else "That run is no twin: it was measured at another time, and maybe on another machine."
    ]
    if other.get("estimated"):
        needed = f"It would need about {format_size(other['peak_bytes'])}, by estimate."
        details += [needed, "Neither time nor accuracy was compared."]
        return Verdict(f"This run fits in memory, and {rival} does not.", details)
    if ours["peak_bytes"] and other["peak_bytes"]:
        headline = f"This run used {_change(ours, other, 'peak_bytes', 'peak memory')} {rival}."
        details.append(
            f"It used {_change(ours, other, 'activation_bytes', 'activation memory')} that run."
        )
    else:
        headline = f"Memory was not measured for both this run and {rival}."
    if ours["step_seconds"] and other["step_seconds"]:
        details.append(
            f"A step took {_change(ours, other, 'step_seconds', 'time')} in that run. "
            "Other work on the machine moves this figure."
        )
    return Verdict(headline, [*details, _accuracy(ours, other)])


def _change(ours: Summary, other: Summary, key: str, what: str) -> str:
    change = round(100 * (ours[key] / other[key] - 1))
    if not change:
        return f"about as much {what} as"
    return f"{abs(change)}% {'more' if change > 0 else 'less'} {what} than"


def _accuracy(ours: Summary, other: Summary) -> str:
    if other["miou"] is None:
        return (
            "Accuracy was not compared: the baseline ran only a few steps, to measure them. "
            "baseline=train trains a twin to the end."
        )
    return (
        f"The mIoU is {100 * ours['miou']:.1f}% against {100 * other['miou']:.1f}%. One seed "
        "cannot tell a real difference from chance: leanseg compare trains several."
    )
