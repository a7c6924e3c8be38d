"""The command line: picks a command, loads its config, and turns mistakes into exit status 2."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from leanseg import __version__
from leanseg.config.values import nearest
from leanseg.errors import UserError, exit_status
from leanseg.help import COMMANDS, OVERVIEW, command_help
from leanseg.startup import import_quickly

if TYPE_CHECKING:
    from leanseg.config.schema import Config


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    return exit_status(lambda: _dispatch(words))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value: see `{self.prog} --help`.")


def _dispatch(words: list[str]) -> int:
    command, *rest = words or ["--help"]
    if command in ("-h", "--help", "help", "--version"):
        print(f"leanseg {__version__}" if command == "--version" else OVERVIEW)
        return 0
    if command not in COMMANDS:
        meant = f"train {command}" if "=" in command else nearest(command, COMMANDS)
        raise UserError(f"There is no command {command}. Did you mean `leanseg {meant}`?")
    if "-h" in rest or "--help" in rest:
        print(command_help(command))
        return 0

    parser = _Parser(prog=f"leanseg {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cfg", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--multirun", "-m", action="store_true")
    rest = [word for word in rest if word != "job" or "--cfg" not in rest]  # Hydra's `--cfg job`
    options = parser.parse_intermixed_args(rest)
    overrides: list[str] = options.overrides
    if options.config_dir:
        if not options.config_dir.is_dir():
            raise UserError(f"--config-dir {options.config_dir} is not a folder.")
        overrides.append(f"hydra.searchpath=['file://{options.config_dir.resolve().as_posix()}']")
    if options.multirun:
        return _sweep(command, overrides, options.cfg)
    return _run(command, overrides, options.cfg)


def _config(command: str, overrides: list[str]) -> "Config":
    from leanseg.config.load import load_config
    from leanseg.config.saved import config_for, evaluation_config

    loaders = {"train": config_for, "evaluate": evaluation_config}
    return loaders.get(command, load_config)(overrides)


def _run(command: str, overrides: list[str], only_print: bool) -> int:
    from leanseg.config.saved import as_yaml

    cfg = _config(command, overrides)
    if only_print:
        print(as_yaml(cfg), end="")
    else:
        import_quickly(f"leanseg.commands.{command}").run(cfg)
    return 0


def _sweep(command: str, overrides: list[str], only_print: bool) -> int:
    from leanseg.assembly.processes import python_command, run_child
    from leanseg.config.load import expand_sweeps
    from leanseg.engine.training.signals import StopRequest

    jobs = expand_sweeps(overrides)
    configs = [_config(command, job) for job in jobs]  # a typo in the last job stops the first
    for number, (job, cfg) in enumerate(zip(jobs, configs, strict=True)):
        if cfg.out and not cfg.resume:
            job.append(f"out={Path(cfg.out, str(number))}")
        if os.environ.get("RANK", "0") == "0":
            print(f"Job {number + 1} of {len(jobs)}: {' '.join(job)}")
        # A process each, so that no job's memory counts another's. But torchrun's ranks can
        # meet only once, so there the jobs share theirs.
        if only_print or "RANK" in os.environ:
            _run(command, job, only_print)
            continue
        stop = StopRequest()
        with stop.listening():
            status = run_child(python_command("leanseg", command, *job), stop)
        if stop or status:
            return 128 + stop.signal if stop else status
    return 0
