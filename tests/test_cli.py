import gc
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from leanseg.cli import main
from leanseg.help import COMMANDS
from leanseg.startup import import_quickly

ROOT = Path(__file__).parents[1]


def test_only_a_new_process_freezes_its_imports_and_collection_goes_on():
    code = (
        "import gc; from leanseg.startup import import_quickly; before = gc.get_freeze_count(); "
        "import_quickly('json'); assert gc.isenabled() and gc.get_freeze_count() > before"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    frozen = gc.get_freeze_count()
    assert import_quickly("json").__name__ == "json" and gc.get_freeze_count() <= frozen


def test_help_imports_nothing_heavy():
    """That is what keeps it within a second."""
    command = [sys.executable, "-X", "importtime", str(ROOT / "train.py"), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: leanseg train")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "leanseg.help" in imported and not imported & {"torch", "numpy", "hydra", "omegaconf"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_its_help_and_its_module(command, capsys):
    assert main([command, "seed=1", "--help"]) == main([]) == 0
    out = capsys.readouterr().out
    assert f"usage: leanseg {command}" in out and f"\n  {command} " in out
    assert (ROOT / "leanseg" / "commands" / f"{command}.py").is_file()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["trian"], "`leanseg train`"),
        (["data=camvid"], "`leanseg train data=camvid`"),
        (["train", "--steps", "3"], "key=value"),
        (["train", "bn=inplce"], "bn=inplace?"),
        (["train", "weights=a.safetensors"], "init=a.safetensors?"),
        (["train", "-m", "bn=inplace,standrd"], "bn=standard?"),
    ],
)
def test_a_mistake_is_status_2_and_one_line_before_any_work(
    words, advice, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert advice in err and err.count("\n") == 1
    assert not out and not list(tmp_path.iterdir())


def test_cfg_prints_the_config(capsys):
    assert main(["train", "seed=3", "--cfg", "job", "bn=standard"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["seed"], printed["bn"]["name"]) == (3, "standard")


def test_a_multirun_gives_each_job_a_process_and_a_folder(monkeypatch):
    started = []

    def run(command, stop):
        started.append(command[command.index("leanseg") :])
        return 0

    monkeypatch.setattr("leanseg.assembly.processes.run_child", run)
    assert main(["train", "-m", "seed=4,5", "out=sweep"]) == 0
    assert [(job[2], job[-1]) for job in started] == [
        ("seed=4", f"out={Path('sweep', '0')}"),
        ("seed=5", f"out={Path('sweep', '1')}"),
    ]
