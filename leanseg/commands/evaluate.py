"""`leanseg evaluate`: IoU by class, a confusion matrix and the worst images."""

from dataclasses import asdict
from pathlib import Path

from leanseg.commands.check import checked_data
from leanseg.commands.trained import load_predictor, made_folder, weights_path
from leanseg.config.data import DataConfig
from leanseg.config.saved import read_config
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted
from leanseg.data.text import printable
from leanseg.engine.evaluation import evaluate, model_ids
from leanseg.engine.evaluation_report import score_table, write_report
from leanseg.errors import UserError


def run(cfg: Config) -> None:
    weights, options = weights_path(cfg), cfg.evaluate
    predictor, info = load_predictor(cfg, options)
    data = _data(cfg, weights.with_name("config.yaml"))
    data_set = checked_data(data, info.crop)
    for note in data_set.notes:  # how the labels were read, and which pairs are left out
        print(note)
    ids = model_ids(data_set.classes, info.classes, by_name=options.match == "names")
    out = made_folder(Path(cfg.out) if cfg.out else weights.parent / "evaluation")

    splits = {"val": data_set.val, "train": data_set.train}
    sources = [source for name, source in splits.items() if options.split in (name, "all")]
    evaluation = evaluate(predictor, sources, ids, len(info.classes), options.worst)
    print(score_table(evaluation.confusion, info.classes), flush=True)
    settings = {"weights": str(weights), "data": data.name, "root": data.root, **asdict(options)}
    write_report(out, evaluation, info.classes, info.colours, settings)
    scored = counted(len(evaluation.images), "image")
    print(printable(f"Scored {scored} (evaluate.split={options.split}). Report: {out}"))


def _data(cfg: Config, saved: Path) -> DataConfig:
    """The data on the command line, or else the data of the run that the weights are in."""
    keys = {override.lstrip("+~").partition("=")[0] for override in cfg.overrides}
    if keys & {"data", "experiment"} or not saved.is_file():
        return cfg.data
    data = read_config(saved).data
    root = f" data.root={data.root}" if data.root else ""
    if changed := sorted(key for key in keys if key.startswith("data.")):
        raise UserError(
            f"With {', '.join(changed)}, name the data set too. The run's own was "
            f"data={data.name}{root}."
        )
    print(printable(f"Using the run's own data: data={data.name}{root}"))
    return data
