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
        shares = [decoding, 1]

        def seconds(work):
            work()
            return 0.01 * loader_settings.PROBES * shares.pop()

        monkeypatch.setattr(loader_settings, "_seconds", seconds)
        monkeypatch.setattr(loader_settings, "cores_of_rank", lambda _: cores)
        monkeypatch.setattr(loader_settings, "shared_memory_of_rank", lambda: shared)
        monkeypatch.setattr(decoded.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        cfg = load_config(["data=camvid", f"data.root={tmp_path}", "data.crop=500", *more])
        return loader_settings.LoaderSettings(
            cfg, open_data(cfg.data, (500, 500)), torch.device(device), World()
        )

    return load


def test_workers_follow_the_cores_and_the_shared_memory(load):
    assert [load(cores=cores).loader.workers for cores in (1, 6, 64)] == [1, 6, 16]
    assert [load(device="cpu", cores=cores).loader.workers for cores in (2, 16)] == [1, 4]
    docker = load(shared=64 * 2**20)  # a batch is 8 MB: two for each worker, and two in use
    assert docker.loader.workers == 2 and "--shm-size" in docker.advice()
    assert load(shared=0).loader.workers == 0
    chosen = load("data.workers=3", shared=64 * 2**20)
    assert chosen.loader.workers == 3
    assert load("data.workers=3").advice() == "Raise data.workers from 3 to 8."


def test_the_cache_is_only_for_runs_that_decoding_limits(load):
    assert load().is_limited_by_decoding(0.015)  # 8 workers give a batch in 10 ms
    assert not load().is_limited_by_decoding(0.025)
    assert load("data.workers=0").is_limited_by_decoding(0.5)
    assert not load(decoding=0.3).is_limited_by_decoding(0.015)
    assert not load("data.cache=false").is_limited_by_decoding(0.015)
    assert "data.cache=auto" in load("data.cache=false").advice()


def test_the_cache_says_where_it_is_and_changes_no_sample(load, tmp_path):
    plain, said = load(), []
    assert plain.cached_loader(1, pytest.fail) is None  # no image would be read twice
    cached = plain.cached_loader(9, said.append)
    assert str(tmp_path / "cache" / "decoded") in said[0] and "MiB" in said[0]
    for _ in range(2):  # filling it, and from it
        for loader_batch in zip(plain.loader._read_batch(1), cached._read_batch(1), strict=True):
            assert torch.equal(*loader_batch)
    source = cached.samples.source
    pixels = sum(
        array.nbytes for i in range(len(source)) for array in plain.loader.samples.source.load(i)
    )
    assert source.estimated_bytes() == (pixels, 0)
    again = load(disk=0)  # a full cache needs no more room, and pays at once
    assert again.cached_loader(1, said.append) and again.filling_steps() == 0


def test_the_cache_leaves_room_on_the_disk(load, tmp_path):
    short = load(disk=decoded.RESERVE + 100)
    assert short.cached_loader(9, pytest.fail) is None
    assert "LEANSEG_CACHE" in short.advice() and not list(tmp_path.glob("cache/decoded/*"))


def test_the_keys_take_what_they_took_as_a_number_and_a_flag(monkeypatch):
    monkeypatch.setenv("CORES", "6")
    data = load_config(["data.workers=${oc.env:CORES}", "data.cache=yes"]).data
    assert (data.workers, data.cache) == (6, True)
    data = load_config(["data=custom"]).data
    assert (data.workers, data.cache) == ("auto", "auto")
    for wrong in ("data.workers=-1", "data.workers=many", "data.workers=null", "data.cache=maybe"):
        with pytest.raises(UserError, match=wrong.partition("=")[0]):
            load_config([wrong])
