"""`leanseg compare`: several arms over several seeds, a process each, and one report."""

import math
import os
from pathlib import Path

from leanseg.config.commands import ViewsConfig
from leanseg.config.data import crop_size
from leanseg.config.load import key_of, load_config
from leanseg.config.run_folder import claimed, new_folder
from leanseg.config.saved import CONFIG_FILE, network_overrides, read_config
from leanseg.config.schema import Config
from leanseg.config.words import literal, quoted
from leanseg.data.io.windows import Thinned, thinned
from leanseg.data.palette import overlay, shrunk
from leanseg.data.sheets import legend_of
from leanseg.engine.datasets.earlier_runs import training_data
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.device import pick_device
from leanseg.engine.inference.evaluation import EXAMPLE_SIDE
from leanseg.engine.inference.rescoring import READING_KEYS
from leanseg.engine.inference.trained import load_predictor
from leanseg.engine.memory.meters import require_meter
from leanseg.engine.memory.planning.resolve import anchor_paths
from leanseg.engine.records.summary import SUMMARY
from leanseg.errors import Stopped, UserError
from leanseg.processes import python_command, run_child
from leanseg.reports.comparison.arms import PLAN_FILE, Arm, asked_arms, settled_arms
from leanseg.reports.comparison.figures import Examples
from leanseg.reports.comparison.report import results_table, write_report
from leanseg.reports.comparison.results import ArmResult, read_run
from leanseg.reports.pages.comparison import write_comparison_page
from leanseg.signals import StopRequest, audible_signals

EXAMPLES = 4


def run(cfg: Config) -> None:
    if "RANK" in os.environ:
        raise UserError("Start `leanseg compare` without torchrun, and set compare.ranks instead.")
    arms, seeds, ranks = asked_arms(cfg), cfg.compare.seeds, cfg.compare.ranks
    first = load_config(arms[0].overrides)
    require_meter(pick_device(first))  # before hours of training, for a report of memory
    if first.data.crop != "auto":  # bad data is reported once, and not by every arm
        checked_data(first.data, crop_size(first.data.crop))
    folder = Path(cfg.out) if cfg.out else new_folder("compare")
    again = f"Run the same command with out={folder} to pick up from here."
    with claimed(folder, resuming=os.path.exists(folder / PLAN_FILE)):
        arms = settled_arms(arms, ranks, folder)
        for arm in arms:
            print(f"{arm.name}: {' '.join([*arm.own, *arm.size])}")
        done, failures = _train_all(arms, seeds, ranks, folder, again)
        results = [_result(arm, done[arm.name], ranks, folder) for arm in arms if done[arm.name]]
        if results:
            shared, shown = " ".join(arms[0].shared), _examples(arms, results)
            report = write_report(folder, results, shared, shown.columns, failures, shown.legend)
            print(f"\n{results_table(results)}\n\nReport: {report}")
            if page := write_comparison_page(folder, results, shown, failures, cfg):
                print(f"Page: {page}")
    if failures:
        raise UserError(f"{' '.join(failures)} The causes are printed above. {again}")


def _train_all(
    arms: list[Arm], seeds: list[int], ranks: int, folder: Path, again: str
) -> tuple[dict[str, list[int]], list[str]]:
    """Seed by seed, so that a slow spell of the machine hits all arms.

    Returns each arm's finished seeds, and what failed. A run that had finished is resumed too,
    so that all are scored on the same data.
    """
    jobs = [(arm, seed) for seed in seeds for arm in arms]
    done: dict[str, list[int]] = {arm.name: [] for arm in arms}
    failures: dict[str, str] = {}
    stop = StopRequest()
    with stop.listening():
        for number, (arm, seed) in enumerate(jobs, 1):
            out = _run_folder(folder, arm, seed)
            if arm.name in failures and not (out / SUMMARY).is_file():
                continue  # it would fail alike
            print(f"\nRun {number} of {len(jobs)}: {arm.name}, seed {seed}", flush=True)
            status = run_child(_command(arm, seed, ranks, out), stop)
            if stop:
                raise Stopped(f"The comparison is stopped. {again}", 128 + stop.signal)
            if status:
                failure = f"{arm.name} failed on seed {seed} (status {status})."
                failures.setdefault(arm.name, failure)
            else:
                done[arm.name].append(seed)
    return done, list(failures.values())


def _run_folder(folder: Path, arm: Arm, seed: int) -> Path:
    return folder / arm.name / f"seed_{seed}"


def _command(arm: Arm, seed: int, ranks: int, out: Path) -> list[str]:
    if (out / CONFIG_FILE).is_file():
        words = ["train", *_reading_overrides(arm), f"resume={out}"]
    else:
        words = ["train", *arm.overrides, f"seed={seed}", "baseline=none", f"out={out}"]
        # Files may have moved or been added since the first run, and all need the same val.
        begun = sorted(out.parent.parent.glob(f"*/seed_*/{CONFIG_FILE}"))
        if begun and getattr(load_config(arm.overrides).data, "splits_of", "") is None:
            words.append(f"data.splits_of={quoted(literal(str(begun[0].parent.absolute())))}")
    if ranks == 1:
        return python_command("leanseg", *words)
    # torchrun would die of a scheduler's notice while its ranks save, and would undo nohup.
    signals = ",".join(number.name for number in audible_signals())
    launcher = ["--standalone", f"--nproc-per-node={ranks}", f"--signals-to-handle={signals}"]
    return python_command("torch.distributed.run", *launcher, "--module", "leanseg", *words)


def _reading_overrides(arm: Arm) -> list[str]:
    """For a run that has begun, and has its other settings. All must read the same data."""
    cfg = load_config(arm.overrides)
    anchor_paths(cfg)
    given = [item for item in arm.overrides if key_of(item) in READING_KEYS - {"data.root"}]
    given += network_overrides(cfg)
    return [*given, f"data.root={cfg.data.root}"] if cfg.data.root else given


def _result(arm: Arm, seeds: list[int], ranks: int, folder: Path) -> ArmResult:
    runs = [read_run(_run_folder(folder, arm, seed), seed) for seed in seeds]
    cfg = read_config(runs[0].folder / CONFIG_FILE)
    batch = cfg.data.batch * cfg.train.accumulate * ranks
    return ArmResult(
        arm.name, " ".join([*arm.own, *arm.size]), batch, crop_size(cfg.data.crop), runs
    )


def _examples(arms: list[Arm], results: list[ArmResult]) -> Examples:
    """Evenly spaced validation images, so none is picked for its looks. An arm's first seed."""
    overrides = {arm.name: arm.overrides for arm in arms}
    data_set = training_data(
        load_config(overrides[results[0].name]), results[0].crop, results[0].runs[0].folder
    )
    count = min(EXAMPLES, len(data_set.val))
    indices = [i * len(data_set.val) // count for i in range(count)]
    samples = [data_set.val.open(index) for index in indices]
    steps = [math.ceil(max(mask.shape) / EXAMPLE_SIDE) for _, mask in samples]
    small = [
        shrunk(thinned(image, step), thinned(mask, step))
        for (image, mask), step in zip(samples, steps, strict=True)
    ]
    pictures = [picture for picture, _ in small]
    masks = [mask for _, mask in small]
    columns = [
        ("image", pictures),
        ("label", [overlay(picture, mask, data_set.colours) for picture, mask in small]),
    ]
    for result in results:
        cfg = load_config([*overrides[result.name], f"weights={result.runs[0].folder}"])
        predictor, info = load_predictor(cfg, ViewsConfig())
        small = []
        for (image, _), step, picture in zip(samples, steps, pictures, strict=True):
            guess = Thinned(image.shape, step)
            for window, mask, _ in predictor.parts(image):
                guess.write(window, mask)
            small.append(shrunk(picture, guess.values))
        columns.append((result.name, [overlay(image, mask, info.colours) for image, mask in small]))
        if (info.classes, info.colours) == (data_set.classes, data_set.colours):  # or other data's
            masks += [mask for _, mask in small]
    legend = legend_of(masks, data_set.classes, data_set.colours)
    return Examples([data_set.val.name(index) for index in indices], columns, legend)
