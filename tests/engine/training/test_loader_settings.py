"""data.workers=auto and data.cache=auto, on machines of made-up sizes."""

import math
from types import SimpleNamespace

import pytest
import torch

from leanseg.config.load import load_config
from leanseg.data.sampling import decoded
from leanseg.engine.datasets.opening import open_data
from leanseg.engine.training import loader_settings
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from tests.data.sources import save_camvid

GIB = 2**30


@pytest.fixture
def load(tmp_path, monkeypatch):
    """On this machine a crop takes 10 ms, of which `decoding` is for the files."""
    save_camvid(tmp_path)
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / "cache"))

    def load(*more, device="cuda", cores=8, shared=math.inf, disk=100 * GIB, decoding=0.9):
        crops = 0.01 * loader_settings.PROBES
        clock = iter([0, crops, crops * (1 + decoding)])
        monkeypatch.setattr(loader_settings, "perf_counter", lambda: next(clock))
        monkeypatch.setattr(loader_settings, "cores_of_rank", lambda _: cores)
        monkeypatch.setattr(loader_settings, "shared_memory_of_rank", lambda: shared)
        monkeypatch.setattr(decoded.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        cfg = load_config(["data=camvid", f"data.root={tmp_path}", "data.crop=500", *more])
        return loader_settings.LoaderSettings(
            cfg, open_data(cfg.data, (500, 500)), torch.device(device), World()
        )

    return load


@pytest.fixture
def said(capsys):
    """What a run prints after steps of `seconds` that have waited so long for their data."""

    def after(settings, waits, seconds=1.0, steps_left=99):
        for wait in waits:
            settings.observe(seconds, wait, steps_left)
        settings.advise()
        return capsys.readouterr().out

    return after


def test_workers_follow_the_cores_and_the_shared_memory(load, said):
    assert [load(cores=cores).loader.workers for cores in (1, 6, 64)] == [1, 6, 16]
    assert [load(device="cpu", cores=cores).loader.workers for cores in (2, 16)] == [1, 4]
    docker = load(shared=64 * 2**20)  # a batch is 8 MB: two for each worker, and two in use
    assert docker.loader.workers == 2 and "--shm-size" in said(docker, [1] * 3)
    assert load(shared=0).loader.workers == 0
    assert load("data.workers=3", shared=64 * 2**20).loader.workers == 3


def test_a_wait_above_a_tenth_is_said_once_even_if_it_comes_in_bursts(load, said):
    assert not said(load(), [0.09] * 100)
    assert said(load("data.workers=3"), [0, 0, 0, 0.8] * 32) == (
        "Steps wait for data, for 20% of their own time. Raise data.workers from 3 to 8.\n"
    )
    assert "data.cache=auto" in said(load("data.cache=false"), [0.2] * 4)


def test_the_epoch_that_fills_the_cache_may_wait(load, said):
    assert not said(load("data.cache=true"), [5] * 3 + [0] * 20)
    assert "Steps wait" in said(load("data.cache=true"), [5] * 20)


def test_the_cache_is_only_for_runs_that_decoding_limits_and_that_it_pays_for(load, said):
    assert said(load(), [0, 0], 0.015)  # 8 workers give a batch in 10 ms
    assert not said(load(), [0, 0], 0.025)
    assert said(load("data.workers=0"), [0, 0], 0.5)
    assert not said(load(decoding=0.3), [0, 0], 0.015)
    assert not said(load("data.cache=false"), [0, 0], 0.015)
    assert not said(load(), [0, 0], 0.015, steps_left=1)  # no image would be read twice
    assert not said(load(disk=decoded.RESERVE + 100), [0, 0], 0.015)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_cache_comes_on_in_mid_run_and_changes_no_sample(load, said, tmp_path, workers):
    folder, words = tmp_path / "cache" / "decoded", ("data.batch=2", f"data.workers={workers}")
    plain, settings = list(load(*words).loader.batches(0, 9)), load(*words)
    batches = settings.loader.batches(0, 9)
    first = next(batches)
    assert not list(folder.glob("*"))
    assert str(folder) in said(settings, [0, 0], 0.001)
    torch.testing.assert_close([first, *batches], plain, atol=0, rtol=0)
    assert list(folder.glob("*"))
    # A full cache needs no more room, and pays at once.
    assert str(folder) in said(load(disk=0), [0, 0], 0.001, steps_left=1)


def test_the_keys_take_what_they_took_as_a_number_and_a_flag(monkeypatch):
    monkeypatch.setenv("CORES", "6")
    data = load_config(["data.workers=${oc.env:CORES}", "data.cache=yes"]).data
    assert (data.workers, data.cache) == (6, True)
    data = load_config(["data=custom"]).data
    assert (data.workers, data.cache) == ("auto", "auto")
    for wrong in ("data.workers=-1", "data.workers=many", "data.workers=null", "data.cache=maybe"):
        with pytest.raises(UserError, match=wrong.partition("=")[0]):
            load_config([wrong])
