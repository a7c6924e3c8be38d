"""Words how a run compares with its baseline, and claims only what was measured."""

from typing import NamedTuple

from leanseg.config.schema import BASELINES, Config
from leanseg.engine.records.summary import Summary
from leanseg.sizes import format_size
from leanseg.tables import percent

ADVICE = "baseline=memory measures a twin with standard batch norm, and baseline=train trains it."
TWIN = "The twin is the same run with only the norm changed."
EARLIER = "The earlier run is no twin: its settings and its machine may differ."


class Verdict(NamedTuple):
    headline: str
    details: list[str]


def verdict(summary: Summary, cfg: Config, failure: str | None = None) -> Verdict:
    """Words a run's result against its baseline. `failure` is why the baseline gave none."""
    other = summary.get("baseline")
    headline, details = _against(summary, other, cfg) if other else _alone(summary, cfg, failure)
    if summary.get("old_costs") or (other and other.get("old_costs")):
        whose = "this run's" if summary.get("old_costs") else "the baseline's"
        details.append(
            f"The settings were changed after {whose} last step. So its memory and time are those "
            "of its old settings, and may not be comparable with another run's."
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
    if cfg.train.time and summary.get("finished"):
        return Verdict(
            "The twin was left out to save time.", ["baseline=memory keeps time for it."]
        )
    cause = failure or "It was stopped, or is still running. Resume the run to finish it."
    return Verdict("The run is complete, but its baseline has not finished.", [cause])


def _against(ours: Summary, other: Summary, cfg: Config) -> Verdict:
    if other.get("estimated"):
        return _not_measured(ours, other)
    if cfg.baseline in BASELINES:
        rival, short, about = "its twin with standard batch norm", "the twin", TWIN
    else:
        rival, short, about = "the earlier run", "the earlier run", EARLIER
    headline, details = f"Memory was not measured for both this run and {rival}.", []
    if ours["peak_bytes"] and other["peak_bytes"]:
        headline = f"This run used {_change(ours, other, 'peak_bytes', 'peak memory')} {rival}."
        activations = _change(ours, other, "activation_bytes", "memory")
        details.append(f"Its activations took {activations} {short}'s.")
    if ours["step_seconds"] and other["step_seconds"]:
        details.append(
            f"Its steps took {_change(ours, other, 'step_seconds', 'time')} {short}'s. "
            "Other work on the machine moves this figure."
        )
    return Verdict(headline, [*details, _accuracy(ours, other), about])


def _not_measured(ours: Summary, other: Summary) -> Verdict:
    """Says that the twin does not fit, but not that this run does: it may exceed the budget too."""
    sizes = f"By estimate, the twin needs {format_size(other['peak_bytes'])}."
    if ours["peak_bytes"]:
        sizes += f" This run used {format_size(ours['peak_bytes'])}."
    details = [sizes, "Neither time nor accuracy was compared.", TWIN]
    return Verdict("The twin with standard batch norm does not fit, and was not measured.", details)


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
        f"The mIoU is {percent(ours['miou'])}% against {percent(other['miou'])}%. One seed "
        "cannot tell a real difference from chance: leanseg compare trains several."
    )
