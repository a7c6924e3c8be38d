"""Handles a resume of a finished run: its weights are scored again, and nothing trains."""

import os
from pathlib import Path

from leanseg.config.data import crop_size
from leanseg.config.saved import CONFIG_FILE, changed_keys, read_config
from leanseg.config.schema import Config
from leanseg.engine.datasets.earlier_runs import training_data
from leanseg.engine.inference.rescoring import READING_KEYS, leak_count, record_scores, rescored
from leanseg.engine.records.checkpoints import checkpoint_files
from leanseg.engine.records.summary import SUMMARY, Summary, how_to_go_on, read_summary
from leanseg.engine.records.weights import FILE_NAME, read_info
from leanseg.engine.training.resume import require_same_classes, say_changes
from leanseg.reports.baseline import rescored_baseline
from leanseg.reports.starting_model import starting_scores, updated


def finished_summary(cfg: Config, folder: Path) -> Summary | None:
    """Returns the run's summary on the present data. None if the trainer has work to do."""
    if not (cfg.resume and (folder / SUMMARY).exists()):
        return None
    recorded = read_summary(folder)
    changes = changed_keys(read_config(folder / CONFIG_FILE), cfg)
    if not recorded.get("finished") or changes.keys() - READING_KEYS:
        return None
    # With a checkpoint the trainer can do more: the last step's weights may now be the best.
    has_checkpoint = bool(checkpoint_files(folder))
    if has_checkpoint and (changes or not (folder / FILE_NAME).exists()):
        return None
    if cfg.data.root and not changes and not os.path.exists(cfg.data.root):
        print(f"{folder} has finished. {cfg.data.root} is gone, so its scores are as recorded.")
        return recorded
    data_set = training_data(cfg, crop_size(cfg.data.crop), folder)
    require_same_classes(read_info(folder).classes, data_set.classes)
    summary = rescored(recorded, folder, cfg, data_set, keep_findings=True)
    if has_checkpoint and summary != recorded:
        return None
    baseline = rescored_baseline(recorded["baseline"], cfg, data_set, folder)
    summary = summary | {"baseline": baseline} | leak_count(data_set)
    if "init" in recorded:
        summary["init"] = updated(recorded["init"], starting_scores(cfg, data_set))
    say_changes(changes)
    record_scores(recorded, summary, folder, cfg)
    print(f"{folder} has finished. {how_to_go_on(summary)}")
    return summary
