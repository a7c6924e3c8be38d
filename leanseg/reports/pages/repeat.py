"""Spells the command that repeats a page's results, for a shell or for Python."""

import json
from pathlib import Path
from typing import NamedTuple

from leanseg.config.data import CustomDataConfig
from leanseg.config.saved import names_test
from leanseg.config.schema import Config
from leanseg.config.words import CONFIG_PATH, RUN_DIR, key_of, leaves, literal, quoted
from leanseg.engine.records.interval import FEW
from leanseg.engine.records.summary import Summary
from leanseg.processes import python_line, shell_line, train_line

OF_OBJECTS = (
    "It was given Python objects, which no shell command or file can hold. Make them again as "
    "before, and put them in place of the dots."
)


class Repeat(NamedTuple):
    line: str
    notes: list[str]


def repeat_run(cfg: Config, folder: Path, ranks: int) -> Repeat:
    """Repeats a run from its saved config, since `auto` could choose other values next time."""
    words = _from_saved(cfg, folder, f"{folder}_repeat")
    notes = ["It reads the run's config.yaml, which has every value that was chosen for the run."]
    if cfg.resume:
        notes.append(
            "This run was resumed. If a setting was changed then, the repeat has the new value "
            "from its first step, and its results may differ."
        )
    if cfg.from_python:
        started = [f"Start the script with torchrun, on {ranks} processes."] if ranks > 1 else []
        return Repeat(python_line(words, cfg.from_python), [OF_OBJECTS, *started, *notes])
    if ranks > 1:
        notes.append(f"This starts all {ranks} processes on one machine.")
    return Repeat(shell_line(*_launcher(ranks), "leanseg", "train", *words), notes)


def repeat_in_folds(cfg: Config, folder: Path, summary: Summary) -> Repeat | None:
    """Repeats a run with cross-validation, if val is small and the data allows it."""
    folds, data = summary.get("possible_folds", 0), cfg.data
    is_small = (summary.get("groups") or FEW) < FEW
    if not (is_small and folds > 1 and isinstance(data, CustomDataConfig)) or data.folds:
        return None
    words = [f"data.folds={folds}", "baseline=none", *["data.val=null"] * names_test(data.val)]
    note = f"Cross-validation trains {folds} models, and scores every image of train and val"
    if cfg.from_python:
        words = [f"{CONFIG_PATH}={folder}", *words]
        own = f"*{words!r}, f'data.fold={{k}}', {f'out={folder}_folds/'!r} + str(k)"
        names = ", ".join(f"{name}=..." for name in cfg.from_python if name != "val_set")
        where = ". Give all items as train_set" * ("val_set" in cfg.from_python)
        line = f"for k in range({folds}): leanseg.train([{own}], {names})"
        return Repeat(line, [f"{note}{where}:"])
    words += [f"data.fold={','.join(map(str, range(folds)))}"]
    line = train_line("--multirun", *_from_saved(cfg, folder, f"{folder}_folds"), *words)
    return Repeat(line, [f"{note}:"])


def follow_up(command: str, cfg: Config, *settings: str, ranks: int = 1) -> str:
    """Spells a command on a finished run. Empty if neither a shell nor Python can give it."""
    pairs = (setting.partition("=") for setting in settings)
    words = [*(_word(key, value) for key, _, value in pairs), *_network_words(cfg)]
    needed = {"train": cfg.from_python, "evaluate": ("network", "val_set"), "predict": ("network",)}
    if (
        command == "evaluate"
        and "train_set" in cfg.from_python
        and "val_set" not in cfg.from_python
    ):
        return ""  # val was a part of that set
    if not (objects := [name for name in cfg.from_python if name in needed[command]]):
        return shell_line(*_launcher(ranks), "leanseg", command, *words)
    return "" if command == "predict" else python_line(words, objects, command)


def _launcher(ranks: int) -> list[str]:
    return ["torchrun", f"--nproc-per-node={ranks}", "-m"] if ranks > 1 else []


def _from_saved(cfg: Config, folder: Path, out: str) -> list[str]:
    return [f"{CONFIG_PATH}={folder}", _word("out", out), *_network_words(cfg)]


def _word(key: str, value: str) -> str:
    return f"{key}={_spelt(value) if set(value) & set('$,') else value}"


def _network_words(cfg: Config) -> list[str]:
    """Names a custom network again, since no file may name code to run."""
    if not cfg.model.network or "network" in cfg.from_python:
        return []
    words = [f"+model.{key}={_spelt(v)}" for key, v in leaves({"network": cfg.model.network})]
    return ["model=custom", *words]


def repeat_command(command: str, cfg: Config, *remarks: str) -> Repeat:
    """Repeats any other command as it was typed, or as it was called from Python."""
    notes = [*remarks, f"Relative paths start from {Path.cwd()}."]
    if cfg.given is None:
        return Repeat(shell_line("leanseg", command, *cfg.overrides), notes)
    stand_ins = ("model.network",) if "network" in cfg.from_python else ()  # for network=
    words = [word for word in cfg.overrides if not key_of(word).startswith(stand_ins)]
    line = python_line(words, cfg.from_python, command)
    if isinstance(classes := getattr(cfg.data, "classes", None), list):  # maybe from classes=
        line = f"{line.removesuffix(')')}, classes={classes!r})"
    return Repeat(line, [OF_OBJECTS, *notes] if cfg.from_python else notes)


def typed_settings(cfg: Config) -> str:
    """Lists the overrides that the user gave, without those that name the output folder."""
    elsewhere = ("out", "resume", RUN_DIR)
    return shell_line(*(word for word in cfg.overrides if key_of(word) not in elsewhere))


def _spelt(value: object) -> str:
    """Spells a value in Hydra's grammar for overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    return quoted(literal(value)) if isinstance(value, str) else json.dumps(value)
