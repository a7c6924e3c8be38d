import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import selection

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if find_spec("hydra"):  # the GPU check runs the layer's tests without it
    from tests import quick_hydra

    quick_hydra.install()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--quick", action="store_true", help="run only a minute's spread of tests")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        return not selection.quick_names(collection_path)
    return None


def pytest_collection_finish():
    """What the imports made stays for good, and walking it would slow every collection."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[i for i in items if not selection.is_quick(i)])
        items[:] = filter(selection.is_quick, items)
    if not torch.cuda.is_available():
        for item in selection.spare_cases(items):
            item.add_marker(pytest.mark.slow)
        is_named = config.getoption("markexpr") or any("::" in word for word in config.args)
        if not (is_named or config.getoption("--slow")):
            for item in filter(lambda item: item.get_closest_marker("long"), items):
                item.add_marker(pytest.mark.skip(reason="long: pass -m long to run it"))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow to run it"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides any GPU from a test, its fixtures and its child processes, unless it is marked `gpu`.

    The tests of ops/ name their devices themselves.
    """
    with pytest.MonkeyPatch.context() as patch:
        of_ops = item.path.is_relative_to(Path(__file__).parent / "ops")
        if not (of_ops or item.get_closest_marker("gpu")):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps checks, indices and built kernels out of the user's own cache. Workers share it."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("LEANSEG_CACHE", str(shared / "cache"))


@pytest.fixture(scope="module")
def thin_resnet18():
    """backbone=resnet18 is a far smaller one, in this process. It is most of a tiny run's time."""
    from leanseg.choices import BACKBONES
    from tests.models.thin import ThinResNet

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "resnet18", ThinResNet)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds camvid/ and formats/."""
    folder = os.environ.get("LEANSEG_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set LEANSEG_TEST_DATA to a folder with camvid/ and formats/")
    return Path(folder).resolve()
