"""The package's shape: what the wheel holds, and what each folder may import."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("configs", "data", "models", "ops")


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def copy_without_symlinks(target):
    """A checkout as Git on Windows makes it."""
    litter = shutil.ignore_patterns("__pycache__", *FOLDERS)
    shutil.copytree(ROOT / "leanseg", target / "leanseg", ignore=litter)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        (target / "leanseg" / name).write_text(f"../{name}")
    for name in ("pyproject.toml", "README.md", "LICENSE", "train.py"):
        shutil.copy(ROOT / name, target)


@pytest.mark.parametrize("folder", ["ops", "models", "data", "leanseg/engine"])
def test_hydra_stays_at_the_edge_and_ops_needs_only_torch(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        for top, *_ in imported_by(path):
            assert top not in ("hydra", "omegaconf", *FOLDERS), path
            if folder == "ops":
                assert top in sys.stdlib_module_names | {"leanseg", "torch", "triton"}, path


def test_private_torch_names_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|^\s*from torch\S* import .*\b_[a-zA-Z]", re.M)
    files = [path for name in ("leanseg", *FOLDERS) for path in (ROOT / name).rglob("*.py")]
    texts = {path: path.read_text("utf-8").replace('"torch._dynamo"', "") for path in files}
    assert {path.name for path, text in texts.items() if private.search(text)} == {
        "torch_private.py"
    }


def test_importing_the_layer_loads_nothing_of_the_trainer():
    code = "import sys, leanseg.ops; print(*sys.modules)"
    loaded = set(python("-c", code, cwd=ROOT, check=True).stdout.split())
    assert "leanseg.ops.modules" in loaded
    assert not loaded & {"hydra", "cv2", "torchvision", "leanseg.engine", "leanseg.models"}


@pytest.mark.parametrize("name", ["data", "models", "ops"])
def test_a_folder_refuses_its_top_level_name(name):
    assert f"as leanseg.{name}" in python("-c", f"import {name}", cwd=ROOT).stderr


def test_a_checkout_without_symlinks_imports(tmp_path):
    copy_without_symlinks(tmp_path)
    code = "import leanseg.data, leanseg.config.load as c; c.load_config([]); print(leanseg.data)"
    assert str(tmp_path / "data") in python("-c", code, cwd=tmp_path, check=True).stdout


def test_the_wheel_is_whole_and_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    copy_without_symlinks(source)
    expected = {
        f"leanseg/{path.relative_to(source).as_posix().removeprefix('leanseg/')}"
        for folder in ("leanseg", *FOLDERS)
        for path in (source / folder).rglob("*.*")
    }
    build = "from setuptools import build_meta; print(build_meta.build_wheel('dist'))"
    name = python("-c", build, cwd=source, check=True).stdout.split()[-1]
    with zipfile.ZipFile(source / "dist" / name) as wheel:
        assert {file for file in wheel.namelist() if ".dist-info/" not in file} == expected
        wheel.extractall(site)
    shutil.rmtree(source)
    run = ["train.steps=2", "data.crop=32", "data.batch=2", "data.workers=0", "baseline=none"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = python("-m", "leanseg", "train", *run, "out=run", cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run/model.safetensors").exists()
