"""`leanseg compare`: trains several sets of settings with several seeds, and reports on them."""

import os
from pathlib import Path

from leanseg.config.data import crop_size
from leanseg.config.load import key_of, load_config
from leanseg.config.run_folder import claimed, new_folder
from leanseg.config.saved import CONFIG_FILE, network_overrides, read_config
from leanseg.config.schema import Config
from leanseg.config.words import literal, quoted
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.device import pick_device
from leanseg.engine.inference.rescoring import READING_KEYS
from leanseg.engine.memory.meters import require_meter
from leanseg.engine.memory.planning.resolve import anchor_paths
from leanseg.engine.records.summary import SUMMARY
from leanseg.errors import Stopped, UserError
from leanseg.processes import python_command, run_child
from leanseg.reports.comparison.arms import PLAN_FILE, Arm, asked_arms, settled_arms
from leanseg.reports.comparison.examples import predict_examples
from leanseg.reports.comparison.report import markdown_table, write_comparison_page, write_markdown
from leanseg.reports.comparison.results import ArmResult, read_run
from leanseg.reports.comparison.tables import results_rows
from leanseg.signals import StopRequest, audible_signals


def run(cfg: Config) -> None:
    if "RANK" in os.environ:
        raise UserError("Start `leanseg compare` without torchrun, and set compare.ranks instead.")
    arms, seeds, ranks = asked_arms(cfg), cfg.compare.seeds, cfg.compare.ranks
    first = load_config(arms[0].overrides)
    require_meter(pick_device(first))  # before hours of training, for a report of memory
    checked_data(first.data, crop_size(first.data.crop))  # so that bad data is reported only once
    folder = Path(cfg.out) if cfg.out else new_folder("compare")
    again = f"Run the same command with out={folder} to pick up from here."
    with claimed(folder, resuming=os.path.exists(folder / PLAN_FILE)):
        arms = settled_arms(arms, ranks, folder)
        for arm in arms:
            print(f"{arm.name}: {' '.join([*arm.own, *arm.size])}")
        done, failures = _train_all(arms, seeds, ranks, folder, again)
        results = [_result(arm, done[arm.name], ranks, folder) for arm in arms if done[arm.name]]
        if results:
            shared, shown = " ".join(arms[0].shared), predict_examples(arms, results)
            report = write_markdown(folder, results, shown, failures, shared)
            print(f"\n{markdown_table(results_rows(results))}\n\nReport: {report}")
            if page := write_comparison_page(folder, results, shown, failures, cfg):
                print(f"Page: {page}")
    if failures:
        raise UserError(f"{' '.join(failures)} The causes are printed above. {again}")


def _train_all(
    arms: list[Arm], seeds: list[int], ranks: int, folder: Path, again: str
) -> tuple[dict[str, list[int]], list[str]]:
    """Trains the arms seed by seed, so that a slow spell of the machine hits them all.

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
    """Lists the overrides that a resumed run needs, so that all runs read the same data."""
    cfg = load_config(arm.overrides)
    anchor_paths(cfg)
    given = [item for item in arm.overrides if key_of(item) in READING_KEYS - {"data.root"}]
    given += network_overrides(cfg)
    return [*given, f"data.root={cfg.data.root}"] if cfg.data.root else given


def _result(arm: Arm, seeds: list[int], ranks: int, folder: Path) -> ArmResult:
    runs = [read_run(_run_folder(folder, arm, seed), seed) for seed in seeds]
    cfg = read_config(runs[0].folder / CONFIG_FILE)
    batch = cfg.data.batch * cfg.train.accumulate * ranks
    settings = " ".join([*arm.own, *arm.size])
    return ArmResult(arm.name, settings, batch, crop_size(cfg.data.crop), runs)
