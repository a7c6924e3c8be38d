"""`leanseg evaluate`: IoU by class, a confusion matrix and the worst images."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from leanseg.assembly.data import checked_data
from leanseg.assembly.predictor import Predict, load_predictor, made_folder, weights_path
from leanseg.config.data import CustomDataConfig
from leanseg.config.saved import evaluation_folder
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted
from leanseg.data.io.images import with_bands
from leanseg.data.io.text import printable
from leanseg.data.source import DataSet
from leanseg.engine.inference.evaluation import evaluate, model_ids
from leanseg.engine.inference.evaluation_report import claim_report, score_table, write_report
from leanseg.engine.inference.units import other_units
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.outputs import REPORTS
from leanseg.pages.evaluation import PAGE, write_evaluation_page


def run(cfg: Config) -> dict[str, Any]:
    """Returns what evaluation.json holds."""
    weights, data = weights_path(cfg), cfg.data
    options = asked = cfg.evaluate
    if data.longer_side and options.longer_side is None:  # the data is scaled already
        options = replace(options, longer_side=0)
        cfg = replace(cfg, evaluate=options)
    predictor, info = load_predictor(cfg, options)
    name = "from Python" if "val_set" in cfg.from_python else data.name
    print(printable(f"Data: {name}" + (f", in {data.root}" if data.root else "")))
    data_set = _open_data(cfg, info)
    if info.bands and not _is_export(cfg):
        predictor = _choosing(info.bands, predictor)
    for note in data_set.notes:  # how the labels were read, and which pairs are left out
        print(note)
    ids = model_ids(data_set.classes, info.classes, by_name=options.match == "names")
    out = made_folder(Path(cfg.out) if cfg.out else evaluation_folder(weights))

    splits = {"val": data_set.val, "train": data_set.train}
    sources = [source for name, source in splits.items() if options.split in (name, "all")]
    claim_report(out / PAGE, min(options.worst, sum(map(len, sources))))
    evaluation = evaluate(predictor, sources, ids, len(info.classes), options.worst)
    print(score_table(evaluation.confusion, info.classes), flush=True)
    settings = {"weights": str(weights), "data": data.name, "root": data.root, **asdict(asked)}
    REPORTS.remove([out / PAGE])
    summary = write_report(out, evaluation, info.classes, info.colours, settings)
    scored = counted(len(evaluation.images), "image")
    print(printable(f"Scored {scored} (evaluate.split={options.split}). Report: {out}"))
    if page := write_evaluation_page(out, evaluation, info, cfg):
        print(printable(f"Page: {page}"))
    return summary


def _is_export(cfg: Config) -> bool:
    """Then the bands are chosen as the files are read."""
    return isinstance(cfg.data, CustomDataConfig) and "val_set" not in cfg.from_python


def _choosing(bands: Sequence[int], predict: Predict) -> Predict:
    return lambda image: predict(with_bands(image, bands, "the image"))


def _open_data(cfg: Config, info: ModelInfo) -> DataSet:
    data = cfg.data
    if not isinstance(data, CustomDataConfig):
        return checked_data(data, info.crop, needs_train=cfg.evaluate.split == "train")
    if _is_export(cfg):
        return checked_data(replace(data, bands=data.bands or info.bands), info.crop)
    data = replace(data, classes=data.classes or list(info.classes))
    data_set = checked_data(data, info.crop, cfg.given)
    name, image = data_set.val.name(0), data_set.val.load(0)[0]
    if doubt := other_units(with_bands(image, info.bands, name) if info.bands else image, info):
        raise UserError(f"{name}: {doubt}")
    return data_set
