"""`leanseg evaluate`: scores a trained model on labelled images, and writes a report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from leanseg.config.data import CustomDataConfig
from leanseg.config.saved import evaluation_folder, names_test
from leanseg.config.schema import Config
from leanseg.data.io.images import Stored, depth_of
from leanseg.data.io.rasters import as_raster
from leanseg.data.run_tables import Entry
from leanseg.data.source import DataSet, Raster, Source
from leanseg.engine.datasets.earlier_runs import for_scoring
from leanseg.engine.datasets.marks import data_marks, weights_marks
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.datasets.out_of_fold import out_of_fold
from leanseg.engine.inference.evaluation import evaluate, model_ids
from leanseg.engine.inference.evaluation_report import (
    claim_report,
    make_room,
    score_table,
    write_report,
)
from leanseg.engine.inference.predictor import Predictor, ensemble
from leanseg.engine.inference.trained import (
    load_predictor,
    made_folder,
    weights_paths,
    within_memory,
)
from leanseg.engine.inference.units import require_units
from leanseg.engine.records.interval import interval_scores, trust_notes
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.reports.pages.evaluation import PAGE, write_evaluation_page
from leanseg.tables import text_table
from leanseg.wording import counted, printable, some


def run(cfg: Config) -> dict[str, Any]:
    """Returns what evaluation.json holds."""
    files, data = weights_paths(cfg), cfg.data
    weights = files[0]
    options = asked = cfg.evaluate
    if data.longer_side and options.longer_side is None:  # the data is scaled already
        options = replace(options, longer_side=0)
        cfg = replace(cfg, evaluate=options)
    predictor, info = load_predictor(cfg, options)
    name = "from Python" if "val_set" in cfg.from_python else data.name
    print(printable(f"Data: {name}" + (f", in {data.root}" if data.root else "")))
    data_set, split = _open_data(cfg, info, weights.parent), options.split
    for note in data_set.notes:  # how the labels were read, and which pairs are left out
        print(note)
    sources, leaked = _chosen(cfg, data_set)
    crossed, models = None, [predictor, *predictor.others]
    if files[1:]:
        as_val = partial(_open_data, cfg, info, weights.parent)
        crossed = out_of_fold(cfg, [file.parent for file in files], data_set, sources, as_val)
        sources, leaked = crossed.sources, crossed.count(range(1))
    ids = model_ids(data_set.classes, info.classes, by_name=options.match == "names")
    out = made_folder(Path(cfg.out) if cfg.out else evaluation_folder(cfg.weights, split))
    claim_report(out / PAGE, min(options.worst, sum(map(len, sources))), split)
    inputs = weights_marks(files, out), data_marks(data, data_set, out)

    def prepare(image: Raster) -> Raster:
        chosen = None if _is_export(cfg) else info.bands
        if chosen or info.no_data not in (None, getattr(image, "no_data", None)):
            stored = Stored(image, bits=depth_of(image[:1, :1].dtype))
            image = as_raster(stored, "the image", image.shape[2], chosen, info.no_data)
        if options.check_units:
            require_units(image, info, "evaluate.")
        return image

    joined = cache(ensemble)  # images with the same predictor share batches

    def own(source: Source, index: int) -> Predictor:
        fair = [models[at] for at in crossed.unseen_by(source, index)] if crossed else []
        return joined(tuple(fair or models))

    suspects = bool(crossed and crossed.is_cross_validation)
    guard = partial(within_memory, options, "evaluate.")
    evaluation = evaluate(predictor, sources, ids, options.worst, prepare, own, suspects, guard)
    trust = interval_scores(evaluation.overlaps, data_set.groups) | {"leaked_images": leaked}
    notes = [*trust_notes(trust, split), *(crossed.notes() if crossed else ())]
    print(score_table(evaluation.confusion, info.classes, split), *notes, sep="\n", flush=True)
    if suspects:
        worst = some(Path(score.name).name for score in evaluation.images)
        print(printable(f"The most suspect labels, in the order of images.csv: {worst}"))
    named = list(map(str, files)) if crossed else str(weights)
    settings = {"weights": named, "data": data.name, "root": data.root, **asdict(asked)}
    make_room(out / PAGE, inputs)
    summary = write_report(out, evaluation, info.classes, info.colours, settings, trust)
    print(f"\n{text_table(evaluation.objects.table(info.classes), right=range(1, 6))}")
    print(evaluation.objects.advice(is_scaled=bool(data.longer_side)))
    scored = counted(len(evaluation.images), "image")
    print(printable(f"Scored {scored} (evaluate.split={split}). Report: {out}"))
    if page := write_evaluation_page(out, evaluation, info, cfg, notes):
        print(printable(f"Page: {page}"))
    return summary


def _is_export(cfg: Config) -> bool:
    """Whether the data is a folder of the user's, whose bands are chosen as its files are read."""
    return isinstance(cfg.data, CustomDataConfig) and "val_set" not in cfg.from_python


def _open_data(cfg: Config, info: ModelInfo, run: Path, against: Sequence[Entry] = ()) -> DataSet:
    """Opens the data by a run's tables, or all of it as val `against` another run's pairs."""
    data, split = cfg.data, cfg.evaluate.split
    if not isinstance(data, CustomDataConfig):
        if split == "test" and data.name == "camvid":
            data = replace(data, val_split="test")
        return checked_data(data, info.crop, needs_train=split == "train")
    earlier, all_val = for_scoring(cfg, run), split == "all" or bool(against)
    earlier = replace(earlier, behind_weights=against or earlier.behind_weights)
    if _is_export(cfg):
        data = replace(data, bands=data.bands or info.bands, antialias=info.antialias)
    else:
        data = replace(data, classes=data.classes or list(info.classes))
    return checked_data(data, info.crop, cfg.given, earlier=earlier, all_val=all_val)


def _chosen(cfg: Config, data_set: DataSet) -> tuple[list[Source], int]:
    """Returns the images to score, and how many of them are related to training images."""
    split, leaks = cfg.evaluate.split, data_set.leaks
    # These have no test split beside val: val is what the user has named as that.
    is_named = cfg.data.name == "camvid" or "val_set" in cfg.from_python
    if split == "test" and not (is_named or names_test(getattr(cfg.data, "val", None))):
        if data_set.test is None:
            raise UserError(
                "The data has no labelled test split. To score a held-out folder, add "
                "data=custom data.root=FOLDER evaluate.split=all."
            )
        return [data_set.test], leaks["test"]
    if split == "train":
        return [data_set.train], 0
    return [data_set.val, *[data_set.train] * (split == "all")], leaks.get("val", 0)
