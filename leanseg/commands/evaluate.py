"""`leanseg evaluate`: IoU by class, a confusion matrix and the worst images."""

from dataclasses import asdict
from pathlib import Path

from leanseg.assembly.data import checked_data
from leanseg.assembly.predictor import load_predictor, made_folder, weights_path
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted
from leanseg.data.io.text import printable
from leanseg.engine.inference.evaluation import evaluate, model_ids
from leanseg.engine.inference.evaluation_report import score_table, write_report


def run(cfg: Config) -> None:
    weights, data, options = weights_path(cfg), cfg.data, cfg.evaluate
    predictor, info = load_predictor(cfg, options)
    print(printable(f"Data: {data.name}" + (f", in {data.root}" if data.root else "")))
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
