"""Scores the model that `init=` names on the run's val, to show whether the run improved on it."""

from pathlib import Path

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.datasets.earlier_runs import ancestors
from leanseg.engine.inference.rescoring import on_val
from leanseg.engine.records.summary import Summary, same_scores
from leanseg.engine.records.weights import is_leanseg_model, read_info
from leanseg.errors import UserError
from leanseg.outputs import file_digest
from leanseg.tables import percent


def starting_scores(cfg: Config, data_set: DataSet) -> Summary | None:
    """Scores a leanseg model that has the data's classes, at its own scale and normalisation."""
    if not (cfg.init and is_leanseg_model(path := Path(cfg.init))):
        return None
    try:
        info, side = read_info(path), cfg.data.longer_side
        bands = tuple(getattr(cfg.data, "bands", None) or ()) or None
        if sorted(info.classes) != sorted(data_set.classes):
            raise UserError("it has other classes.")
        if bands != info.bands or side not in (None, info.longer_side):  # val is read with these
            raise UserError("it has another data.bands or data.longer_side.")
        scores = on_val(path, cfg, data_set)[0].confusion.scores(info.classes)
    except UserError as error:
        print(f"Note:    The starting model is not scored: {error}")
        return None
    print(f"Init:    val mIoU {percent(scores['miou'])} before training")
    is_checked = bool(data_set.tables and ancestors(cfg))  # then leaked_images counts its images
    return scores | {"digest": file_digest(path), "leaks_checked": is_checked, "stale": False}


def updated(recorded: Summary | None, present: Summary | None) -> Summary | None:
    """Chooses a resumed run's starting scores. They stand if the file is gone or was replaced."""
    if not recorded:
        return present
    if not (present and present["digest"] == recorded["digest"]):
        return recorded | {"stale": True}
    is_same = same_scores(recorded["class_iou"], present["class_iou"])
    return recorded | {"stale": False} if is_same else present
