"""Writes a training run's report.html, from the files in its folder."""

from contextlib import suppress
from pathlib import Path

from leanseg.config.data import crop_size
from leanseg.config.run_folder import REPORT
from leanseg.config.saved import CONFIG_FILE, read_config
from leanseg.config.schema import BASELINES, Config
from leanseg.engine.inference.findings import read_findings
from leanseg.engine.memory.planning.real_size import RealSize
from leanseg.engine.migrations.stored import completed
from leanseg.engine.records.curves import Curves, read_curves
from leanseg.engine.records.final_table import monitor_of, result_notes, result_rows
from leanseg.engine.records.interval import trust_notes
from leanseg.engine.records.log import METRICS
from leanseg.engine.records.summary import Summary
from leanseg.engine.records.weights import FILE_NAME, read_info
from leanseg.errors import UserError
from leanseg.reports.pages.charts import curve_series, line_charts
from leanseg.reports.pages.outcome import next_steps, outcome
from leanseg.reports.pages.render import Content, write_page
from leanseg.reports.pages.repeat import repeat_run, typed_settings
from leanseg.reports.pages.scores import class_table, findings_content
from leanseg.reports.pages.verdict import verdict
from leanseg.sizes import format_size
from leanseg.wording import counted


def write_run_page(
    folder: Path, summary: Summary, *, real_size: RealSize | None = None, failure: str | None = None
) -> Path | None:
    """Writes the page. `failure` says why the baseline gave no result, if it gave none."""

    def content() -> Content:
        return _content(folder.resolve(), completed(summary), failure) | {"real_size": real_size}

    return write_page(folder / REPORT, "run.html", content)


def _content(folder: Path, summary: Summary, failure: str | None) -> Content:
    cfg, other = read_config(folder / CONFIG_FILE), summary.get("baseline")
    findings, ranks = read_findings(folder, summary), summary.get("ranks", 1)
    names = [summary["bn"], other.get("bn", "baseline") if other else ""]
    if cfg.baseline not in BASELINES:  # an earlier run may have the same norm
        names = ["this run", "earlier run"]
    results = result_rows(summary, other)
    results[0][1:3] = names[: len(results[0]) - 1]
    runs, weights = zip(names, (summary, other), strict=True), folder / FILE_NAME
    curves, monitor = _curves(folder, summary, cfg), monitor_of(summary)
    logged = [(name, [own]) for name, own in zip(names, curves, strict=False) if own]
    is_demo, scores = cfg.data.name == "demo", curves[0].monitored if curves[0] else {}
    return {
        "outcome": None if is_demo else outcome(summary, scores),
        "next_steps": [] if is_demo else next_steps(summary, cfg, folder, scores, findings),
        "name": folder.name,
        "facts": _facts(folder, summary, cfg, ranks),
        "verdict": verdict(summary, cfg, failure),
        "results": results,
        "notes": trust_notes(summary) * is_demo + result_notes(summary, other),
        "best_step": f"{summary['best_step']:,}",
        "charts": line_charts(curve_series(logged, monitor)),
        "classes": class_table(summary, findings.colours if findings else None, other),
        "findings": findings and findings_content(findings),
        "memory": [(name, run) for name, run in runs if run and run["peak_bytes"]],
        "weights": weights.is_file() and format_size(weights.stat().st_size),
        "repeat": repeat_run(cfg, folder, ranks),
        "typed": typed_settings(cfg),
        "config": (folder / CONFIG_FILE).read_text(encoding="utf-8").splitlines(),
    }


def _facts(folder: Path, summary: Summary, cfg: Config, ranks: int) -> dict[str, str]:
    model = cfg.model.name
    with suppress(UserError):  # the weights may have been moved away
        model = read_info(folder).spec.title
    data = "from Python" if "train_set" in cfg.from_python else cfg.data.root or cfg.data.name
    height, width = crop_size(cfg.data.crop)
    batch = cfg.data.batch * cfg.train.accumulate * ranks
    device = "GPU" if summary.get("device") == "cuda" else "CPU"
    return {
        "Model": f"{model}, bn={cfg.bn.name}, memory.recompute={cfg.memory.recompute}",
        "Data": f"{data}, {counted(len(summary['class_iou']), 'class')}",
        "Training": f"{counted(summary['steps'], 'step')} of {batch}×{height}×{width}, "
        f"{cfg.optim.name}, {cfg.train.precision}, {device}, {counted(ranks, 'process')}",
    }


def _curves(folder: Path, summary: Summary, cfg: Config) -> list[Curves | None]:
    """Reads the logs of the run and of a trained baseline. A deleted one gives None."""
    folders, monitor = [folder], monitor_of(summary)
    if (other := summary.get("baseline")) and other["miou"] is not None:
        folders.append(folder / ("baseline" if cfg.baseline in BASELINES else "baseline_earlier"))
    return [read_curves(run, monitor) if (run / METRICS).is_file() else None for run in folders]
