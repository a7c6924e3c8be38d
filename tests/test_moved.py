"""What was written or stored against the last release still opens, wherever its modules went."""

import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def test_each_way_of_importing_works_in_a_new_process_and_loads_nothing_early():
    code = """
import sys, leanseg
assert [name for name in sys.modules if "leanseg" in name and name[0] != "_"] == [
    "leanseg.moved", "leanseg"] and "torch" not in sys.modules
import leanseg.ops
assert leanseg.ops.backends.backend_name("meta") == "torch"
from leanseg.ops.backends import loss_torch, torch_backend
assert hasattr(loss_torch, "dice_sums") and hasattr(torch_backend, "statistics")
from leanseg.engine import loop
import leanseg.engine.training.loop as new
assert loop is new and new.__spec__.name == "leanseg.engine.training.loop"
from leanseg.engine.optimiser import *
from leanseg.models.heads import *
assert Schedule(10, 0, 1).scale(5) == 0.5 and ASPP and AuxiliaryHead
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=HERE.parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_threads_that_import_an_old_path_at_once_all_get_it_and_its_file_can_be_read():
    code = """
import importlib.util, pkgutil
from concurrent.futures import ThreadPoolExecutor
import leanseg.data

def load(_):
    from leanseg.data.window import padded
    return padded

assert len(set(ThreadPoolExecutor(4).map(load, range(4)))) == 1
assert b"Backbones" in pkgutil.get_data("leanseg.models", "__init__.py")
spec = importlib.util.find_spec("leanseg.commands.twin")
assert "main" in spec.loader.get_code(spec.name).co_names
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=HERE.parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_an_unknown_name_is_still_an_error():
    with pytest.raises(ImportError):
        from leanseg.models.heads import Unknown  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("leanseg.ops.backends.unknown")


def test_modules_pickled_by_the_release_compute_what_they_did():
    stored = torch.load(HERE / "engine/formats/modules-efff6f0.pt", weights_only=False)
    assert stored.keys() == {"block", "converted", "plus", "paper"}
    for module, given, expected in stored.values():
        result = module(given)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
        result.sum().backward()
