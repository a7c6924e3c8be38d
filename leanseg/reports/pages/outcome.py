"""Words how good a run's model is, and what its owner could do next."""

from pathlib import Path
from typing import NamedTuple

from leanseg.config.schema import Config
from leanseg.engine.inference.findings import Findings
from leanseg.engine.memory.planning.resolve import FEWEST_STEPS
from leanseg.engine.records.curves import Curve
from leanseg.engine.records.final_table import monitor_of
from leanseg.engine.records.interval import trust_notes
from leanseg.engine.records.scores import short_name
from leanseg.engine.records.summary import Summary
from leanseg.reports.pages.repeat import follow_up, repeat_in_folds
from leanseg.reports.pages.verdict import Verdict
from leanseg.tables import percent
from leanseg.wording import counted

MOST_STEPS = 3  # that are proposed
GAIN = 0.005  # of the last validation, from which on a longer run is proposed
LONGER = 3  # times as long
WEAK = 0.7  # a class's IoU
ODD = 3  # an odd image has this many times the usual share of wrong pixels
ODD_SHARE = 0.05  # and at least this share


class NextStep(NamedTuple):
    advice: str
    command: str


def outcome(summary: Summary, scores: Curve) -> Verdict:
    """Gives the score with what it rests on, and the weakest class, which the mean would hide."""
    headline, details = f"The validation mIoU is {percent(summary['miou'])}%.", trust_notes(summary)
    iou, name = _weakest(summary)
    details.append(f'The weakest class is "{name}", with an IoU of {percent(iou)}%.')
    if len(scores) != 1:  # a single validation chooses nothing
        details.append(
            f"These images also chose the saved weights, by their {monitor_of(summary).title}, so "
            "new images may score a little lower."
        )
    return Verdict(headline, details)


def next_steps(
    summary: Summary, cfg: Config, folder: Path, scores: Curve, findings: Findings | None
) -> list[NextStep]:
    """Proposes what follows from this run. `scores` is the curve of the score that it monitors."""
    steps, (iou, name), weights = [], _weakest(summary), f"weights={folder}"
    *earlier, last = [scores[step] for step in sorted(scores)] or [0]
    is_rising = earlier and last > max(earlier) + GAIN
    is_brief = not earlier and summary["steps"] < FEWEST_STEPS  # and has no curve to go by
    if (is_rising or is_brief) and not summary["stopped_early"]:
        advice = f"Train longer: this run made only {counted(summary['steps'], 'step')}."
        if earlier:
            gain = percent(last - max(earlier))
            advice = f"Train longer: the last validation still gained {gain} points."
        longer, ranks = (f"resume={folder}", *_longer(cfg)), summary.get("ranks", 1)
        steps.append(NextStep(advice, follow_up("train", cfg, *longer, ranks=ranks)))
    if iou < WEAK and cfg.data.name == "custom":
        advice = (
            f'Label more images that show "{name}". With your folder as input, this drafts their '
            "labels, and names the images that the model is least sure of."
        )
        words = weights, "input=unlabelled", "predict.format=labelme"
        steps.append(NextStep(advice, follow_up("predict", cfg, *words)))
    if folds := repeat_in_folds(cfg, folder, summary):
        steps.append(NextStep(f"Get a surer score. {folds.notes[0]}", folds.line))
    if findings and findings.worst:
        worst, usual = findings.worst[0].score, 1 - findings.confusion.pixel_accuracy()
        if worst.wrong > max(ODD * usual, ODD_SHARE):
            advice = (
                f"Look at the label of {Path(worst.name).name}: {worst.wrong:.0%} of it differs "
                f"from the prediction, where {usual:.0%} is usual. This ranks all images."
            )
            steps.append(NextStep(advice, follow_up("evaluate", cfg, weights)))
    return [step for step in steps if step.command][:MOST_STEPS]


def _weakest(summary: Summary) -> tuple[float, str]:
    known = ((iou, name) for name, iou in summary["class_iou"].items() if iou is not None)
    iou, name = min(known)
    return iou, short_name(name)


def _longer(cfg: Config) -> list[str]:
    """Raises both limits, since either may have ended the run."""
    words = [] if cfg.train.steps == "auto" else [f"train.steps={LONGER * cfg.train.steps}"]
    if cfg.train.seconds:
        words.append(f"train.time={round(LONGER * cfg.train.seconds)}s")
    return words
