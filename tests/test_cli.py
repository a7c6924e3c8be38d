import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from leanseg.cli import main
from leanseg.config.help import COMMANDS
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
    assert "leanseg.config.help" in imported
    assert not imported & {
        "torch",
        "numpy",
        "hydra",
        "omegaconf",
    }


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["--steps", "3"], 2)])
def test_a_reader_that_has_gone_changes_no_exit_status(words, status):
    reader, pipe = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, ROOT / "train.py", *words], stdout=pipe, stderr=pipe)
    os.close(pipe)
    assert done.returncode == status


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_that_a_full_disk_lost_is_a_failure(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["--help"]) == 2
    assert "output was lost" in capsys.readouterr().err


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
        (["zzz"], "no command zzz. Use train, check"),
        (["train", "bn=glob(*)"], "add --multirun"),
        (["train", "-m", "bn=glob(x*)"], "matches no file"),
        (["train", "-m", "seed=range(0)"], "no job"),
        (["train", "-m", "optim.lr=interval(0,1)"], "hydra/sweeper=optuna"),
        (["train", "-m", "lr=interval(0,1)", "hydra/sweeper=optuna"], "optim.lr?"),
        (["train", "-m", "bn=inplace,standrd", "hydra/sweeper=optuna"], "bn=standard?"),
        (["train", "-m", "seed=0,1", "hydra/launcher=joblb"], "hydra/launcher=joblib?"),
        (["train", "hydra.job.chdir=true"], "never changes"),
        (["train", "~data"], "data=demo"),
        (["train", "data=null"], "data=demo"),
        (["train", "--resolve"], "add --cfg"),
        (["train", "--config-path", "nowhere"], "not a folder"),
        (["train", "--config-path", "."], "has no config.yaml"),
        (["train", "--config-name", "mine"], "'mine'"),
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


def test_cfg_and_info_take_hydras_forms_and_leave_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def printed(*words):
        assert main(["train", *words]) == 0
        return capsys.readouterr().out

    assert yaml.safe_load(printed("--cfg", "job", "--resolve"))["memory"]["lean"] is True
    assert printed("--cfg", "seed=3", "--package", "seed") == "3\n"
    words = "seed=3", "hydra.run.dir=é/${seed}", "-c", "hydra", "--resolve"
    assert yaml.safe_load(printed(*words))["run"]["dir"] == "é/3"
    assert "bn/standard" in printed("--info", "defaults", "+bn=standard")
    assert "out: café (1)" in printed("--info", "out=café (1)")
    assert printed("-m", "seed=4,5", "--cfg").count("\nseed: ") == 2
    for folders, outs in {
        (): ["null", "null"],
        ("out=é",): [Path("é/0"), Path("é/1")],
        ("hydra.sweep.dir=s", "hydra.sweep.subdir=${seed}"): [Path("s/4"), Path("s/5")],
    }.items():
        lines = printed("-m", "seed=4,5", *folders, "--cfg").splitlines()
        assert [line for line in lines if line.startswith("out: ")] == [f"out: {o}" for o in outs]
    assert not list(tmp_path.iterdir())


def test_loading_a_config_imports_no_torch():
    code = (
        "import sys; from leanseg.cli import main; import leanseg.config.sweep.launch; "
        "assert main(['check', '--cfg']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)
