"""Writes evaluation.html: a split's scores, its confusion matrix and example predictions."""

from pathlib import Path

from leanseg.config.members import members
from leanseg.config.schema import Config
from leanseg.engine.inference.evaluation import Evaluation
from leanseg.engine.inference.findings import Findings
from leanseg.engine.records.weights import ModelInfo
from leanseg.outputs import REPORTS
from leanseg.reports.pages.render import Content, write_page
from leanseg.reports.pages.repeat import repeat_command
from leanseg.reports.pages.scores import class_table, findings_content
from leanseg.tables import percent
from leanseg.wording import counted

PAGE = "evaluation.html"  # not a run's name for it, since out= may be the run's folder
MOST_SHOWN = 12  # of the worst; the folder worst/ has all that were asked for


def write_evaluation_page(
    out: Path, found: Evaluation, info: ModelInfo, cfg: Config, notes: list[str]
) -> Path | None:
    return write_page(out / PAGE, PAGE, lambda: _content(found, info, cfg, notes), REPORTS)


def _content(evaluation: Evaluation, info: ModelInfo, cfg: Config, notes: list[str]) -> Content:
    confusion, worst = evaluation.confusion, evaluation.examples[:MOST_SHOWN]
    findings = Findings(info.classes, info.colours, confusion, worst, evaluation.best)
    data = "from Python" if "val_set" in cfg.from_python else cfg.data.root or cfg.data.name
    split = cfg.evaluate.split
    of_split = "" if split == "all" else f" of {split}"
    named = cfg.weights if isinstance(cfg.weights, list) else [cfg.weights]
    count = len(members(cfg.weights))
    title = info.spec.title if count == 1 else f"an ensemble of {count} models"
    return {
        "name": ", ".join(Path(path).name for path in named),
        "facts": {
            "Weights": f"{', '.join(named)}: {title}",
            "Data": f"{data}, evaluate.split={split}",
        },
        "headline": f"The mIoU is {percent(confusion.miou())}% on "
        f"{counted(len(evaluation.images), 'image')}{of_split}.",
        "details": [
            f"The mean Dice is {percent(confusion.dice())}%, and the pixel accuracy "
            f"{percent(confusion.pixel_accuracy())}%.",
            *notes,
        ],
        "classes": class_table(confusion.scores(info.classes), info.colours),
        "objects": evaluation.objects.table(info.classes),
        "min_area": evaluation.objects.advice(is_scaled=bool(cfg.data.longer_side)),
        "findings": findings_content(findings),
        "suspects": evaluation.by_suspicion,
        "repeat": repeat_command("evaluate", cfg),
    }
