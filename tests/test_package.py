"""The package's shape: what the wheel holds, and what each folder may import."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands.training import write_export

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


def built_wheel(source):
    build = "from setuptools import build_meta; print(build_meta.build_wheel('dist'))"
    name = python("-c", build, cwd=source, check=True).stdout.split()[-1]
    return zipfile.ZipFile(source / "dist" / name)


def packaged(wheel):
    return {file for file in wheel.namelist() if ".dist-info/" not in file}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel as pip unpacks it, with no source left."""
    source, site = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    copy_without_symlinks(source)
    expected = {
        f"leanseg/{path.relative_to(source).as_posix().removeprefix('leanseg/')}"
        for folder in ("leanseg", *FOLDERS)
        for path in (source / folder).rglob("*.*")
    }
    with built_wheel(source) as wheel:
        assert packaged(wheel) == expected
        wheel.extractall(site)
    shutil.rmtree(source)
    return site


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks")
def test_a_git_clone_with_its_symlinks_gives_the_same_wheel(site, tmp_path):
    copy_without_symlinks(tmp_path)
    for name in FOLDERS:
        (tmp_path / "leanseg" / name).unlink()
        (tmp_path / "leanseg" / name).symlink_to(f"../{name}")
    with built_wheel(tmp_path) as wheel:
        assert packaged(wheel) == {
            p.relative_to(site).as_posix() for p in site.glob("leanseg/**/*.*")
        }


def installed_with(distribution, extras=(), found=None):
    """The names of what pip brings along, each with an extra that is asked of it."""
    found = set() if found is None else found
    for extra in ("", *extras):
        if (key := (canonicalize_name(distribution.name), extra)) in found:
            continue
        found.add(key)
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                installed_with(metadata.distribution(needed.name), needed.extras, found)
    return found


@pytest.mark.long
def test_the_wheel_works_outside_the_checkout_with_no_extras(site, tmp_path):
    (ours,) = metadata.distributions(path=[str(site)])
    present = {name for name, _ in installed_with(ours)}
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if present.isdisjoint(map(canonicalize_name, owners))
        and module not in sys.stdlib_module_names  # some packages ship a backport
    ]
    assert "pytest" in absent
    write_export(tmp_path / "my_export")
    script = shutil.copy(ROOT / "tests/without_extras.py", tmp_path)
    done = python(script, *absent, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert str(site) in done.stdout and (tmp_path / "demo/model.safetensors").exists()
