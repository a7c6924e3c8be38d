import sys

import pytest

from leanseg.cache import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folders")
def test_the_cache_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("LEANSEG_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder("a") == tmp_path / ".cache/leanseg/a"
    with monkeypatch.context() as torch_alone:
        torch_alone.setitem(sys.modules, "platformdirs", None)
        assert cache_folder("a") == tmp_path / ".cache/leanseg/a"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder("a") == tmp_path / "xdg/leanseg/a"
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / "mine"))
    assert cache_folder("a") == tmp_path / "mine/a"
