"""The command line: picks a command, loads its config, and turns mistakes into exit status 2."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from leanseg import clock
from leanseg.config.help import COMMANDS, command_help, overview
from leanseg.config.values import nearest
from leanseg.errors import UserError, exit_status
from leanseg.startup import import_quickly
from leanseg.version import __version__

if TYPE_CHECKING:
    from leanseg.config.schema import Config

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
# Options whose value may be left out, and is then the first. argparse would take a setting for it.
SHOWN = {"--cfg": ("job", "hydra", "all"), "--info": INFO}
SHORT = {"-c": "--cfg", "-i": "--info"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit status."""
    clock.restart()
    command, *words = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with exit_status() as end:
        if text := _help_for(command, words):
            print(text)
        else:
            from leanseg.config.sweep.plan import asks_for_sweep
            from leanseg.processes import end_with_launcher

            options = _options(command, words)
            overrides = [*options.overrides, *_source_words(options)]
            end_with_launcher()
            is_sweep = options.multirun or asks_for_sweep(overrides)
            if options.cfg or options.info:
                _show(command, overrides, options, is_sweep=is_sweep)
            elif is_sweep:
                from leanseg.config.sweep.launch import sweep

                end.status = sweep(command, overrides, partial(_config, command), main)
            else:
                cfg = _config(command, overrides)
                import_quickly(f"leanseg.commands.{command}").run(cfg)
    return end.status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value: see `{self.prog} --help`.")


def _help_for(command: str, words: list[str]) -> str | None:
    """Returns the help or the version, if one is asked for. Refuses an unknown command."""
    if command in ("-h", "--help", "help", "--version"):
        return f"leanseg {__version__}" if command == "--version" else overview()
    if command not in COMMANDS:
        meant = f"train {command}" if "=" in command else nearest(command, COMMANDS)
        advice = f"Did you mean `leanseg {meant}`?" if meant else f"Use {', '.join(COMMANDS)}."
        raise UserError(f"There is no command {command}. {advice}")
    return command_help(command) if "-h" in words or "--help" in words else None


def _options(command: str, words: list[str]) -> argparse.Namespace:
    """Parses Hydra's options. Its own parser fails on Python 3.14."""
    parser = _Parser(prog=f"leanseg {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for option, choices in SHOWN.items():
        parser.add_argument(option, choices=choices)
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--multirun", "-m", action="store_true")
    words = [SHORT.get(word, word) for word in words]
    for at, (word, following) in enumerate(zip(words, [*words[1:], "-"], strict=False)):
        if word in SHOWN and (following.startswith(("-", "~")) or "=" in following):
            words[at] = f"{word}={SHOWN[word][0]}"
    options = parser.parse_intermixed_args(words)
    if (options.resolve or options.package) and not options.cfg:
        raise UserError("--resolve and --package change what --cfg prints: add --cfg job.")
    return options


def _source_words(options: argparse.Namespace) -> list[str]:
    """Spells --config-path, --config-name and --config-dir as words among the overrides."""
    for folder in (options.config_path, options.config_dir):
        if folder and not folder.expanduser().is_dir():
            raise UserError(
                f"{folder} is not a folder. Give --config-path and --config-dir a folder, and a "
                "file's name as --config-name."
            )
    words = []
    if options.config_path:
        words.append(f"--config-path={os.path.abspath(options.config_path.expanduser())}")
    if options.config_name not in (None, "config", "config.yaml"):
        words.append(f"--config-name={options.config_name}")
    if options.config_dir:
        place = options.config_dir.expanduser().resolve().as_posix().replace("'", r"\'")
        words.append(f"hydra.searchpath=['file://{place}']")
    return words


def _config(command: str, overrides: list[str]) -> "Config":
    from leanseg.config.load import load_config
    from leanseg.config.saved import config_for, evaluation_config

    loaders = {"train": config_for, "evaluate": evaluation_config}
    return loaders.get(command, load_config)(overrides)


def _show(command: str, words: list[str], options: argparse.Namespace, *, is_sweep: bool) -> None:
    """Prints what --cfg and --info ask for. For a sweep, Hydra's part is that of the first job."""
    from leanseg.config import show
    from leanseg.config.sweep.plan import Plan
    from leanseg.config.words import texts_of

    # Only a run that starts needs a folder of its own, which a repeated one may not have yet.
    loader = "check" if command == "train" and "resume" not in texts_of(words) else command
    config_of = partial(_config, loader)
    jobs = Plan(words).checked(config_of) if is_sweep else [(words, config_of(words))]
    of_hydra = (options.package or "").partition(".")[0] == "hydra"
    if options.info:
        show.show_info(jobs[0][0], options.info)
    if options.cfg == "hydra" or of_hydra or (options.cfg == "all" and not options.package):
        show.show_hydra(jobs[0][0], options.package, resolve=options.resolve)
    if options.cfg in ("job", "all") and not of_hydra:
        for number, (job, cfg) in enumerate(jobs):
            if is_sweep:
                print(f"Job {number + 1} of {len(jobs)}: {' '.join(job)}")
            show.show_job(cfg, options.package)
