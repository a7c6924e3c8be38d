"""Scores a finished run's weights on the data as it is now. It needs no checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from leanseg.config.commands import ViewsConfig
from leanseg.config.saved import CONFIG_FILE, as_yaml, changed_keys, read_config
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.inference.evaluation import Evaluation, evaluate, model_ids
from leanseg.engine.inference.examples import REPORTED
from leanseg.engine.inference.findings import Findings, read_findings, save_findings
from leanseg.engine.inference.trained import load_predictor, within_memory
from leanseg.engine.migrations.stored import completed
from leanseg.engine.records.final_table import monitor_of
from leanseg.engine.records.interval import interval_scores, possible_folds
from leanseg.engine.records.summary import SUMMARY, Summary, same_scores, say_new_best
from leanseg.engine.records.weights import ModelInfo
from leanseg.files import write_json, write_text

# Where and how the data is read. A run can take new ones without making a step.
READING_KEYS = {"data.root", "data.download", "data.skip_bad", "data.workers", "data.cache"}


def on_val(
    weights: Path, cfg: Config, data_set: DataSet, worst: int = 0
) -> tuple[Evaluation, ModelInfo]:
    """Scores any saved model on a run's val, as `predict` would run it."""
    precision = cfg.train.precision if cfg.train.precision in ("fp32", "tf32") else "auto"
    cfg = replace(cfg, weights=str(weights), train=replace(cfg.train, precision=precision))
    torch.backends.cudnn.benchmark = False  # or it would tune again for every size of image
    predict, info = load_predictor(cfg, ViewsConfig())
    ids = model_ids(data_set.classes, info.classes, by_name=True)
    with within_memory(ViewsConfig(), "evaluate."):
        return evaluate(predict, [data_set.val], ids, worst), info


def rescored(
    summary: Summary, run: Path, cfg: Config, data_set: DataSet, *, keep_findings: bool = False
) -> Summary:
    """Returns the run's `summary` with scores on this data, or as it is if they still hold.

    `keep_findings` saves what the run's report needs, unless the run has it already.
    """
    found, info = on_val(run, cfg, data_set, REPORTED if keep_findings else 0)
    scores = found.confusion.scores(info.classes)
    if keep_findings and not read_findings(run, summary | scores):
        findings = Findings(info.classes, info.colours, found.confusion, found.examples, found.best)
        save_findings(run, findings, summary["best_step"])
    if same_scores(summary["class_iou"], scores["class_iou"]):
        return summary
    is_last = summary.get("best_step") == summary.get("steps")
    new = completed(summary) | scores | interval_scores(found.overlaps, data_set.groups)
    # By the run's own monitor: an earlier run may have another than `cfg`.
    return new | {"score": monitor_of(new).of(new), "final_miou": new["miou"] if is_last else None}


def leak_count(data_set: DataSet) -> Summary:
    """Counts the validation images that are related to training images, and the possible folds."""
    leaked = data_set.leaks.get("val", 0)
    return {"leaked_images": leaked, "possible_folds": possible_folds(data_set)}


def record_scores(old: Summary, new: Summary, run: Path, cfg: Config) -> None:
    """Writes a run's new scores, and the config that names their data, if either has changed."""
    say_if_changed(old, new, new["bn"])
    if new != old:
        write_json(run / SUMMARY, new)
    if changed_keys(read_config(run / CONFIG_FILE), cfg):
        write_text(run / CONFIG_FILE, as_yaml(cfg))


def say_if_changed(old: Summary, new: Summary, label: str) -> None:
    was, now = ((completed(summary)["score"], summary["best_step"]) for summary in (old, new))
    say_new_best(print, label, was, now, monitor_of(new))
