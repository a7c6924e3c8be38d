"""We replace only a file that leanseg wrote, from the same input, and that nobody has changed."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from leanseg.errors import UserError
from leanseg.outputs import Outputs

# One format carries its record, and the other has it in the hidden folder.
pytestmark = pytest.mark.parametrize("name", ["a.png", "a.csv"])
OURS, OTHERS = Outputs(["one"]), Outputs(["two"])


def test_only_an_unchanged_file_from_the_same_input_is_replaced(tmp_path, name):
    path = tmp_path / "out" / name
    OURS.write(path, b"first")
    OURS.write(path, b"second")
    assert OURS.owns(shutil.copytree(path.parent, tmp_path / "copy") / name)
    with pytest.raises(UserError, match="another input"):
        OTHERS.write(path, b"third")
    for edited in (path.read_bytes().replace(b"second", b"Second"), path.read_bytes() + b"+", b""):
        path.write_bytes(edited)
        with pytest.raises(UserError, match=r"edited.*out="):
            OURS.claim([path])
        assert not OURS.remove([path]) and path.read_bytes() == edited
    Outputs(["one"], overwrite=[path]).write(path, b"fourth")
    assert OURS.remove([path]) == [path] and not path.exists()


def test_a_file_that_is_saved_during_the_work_stays(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(UserError), OURS.file(path):
        path.write_bytes(b"mine")
    assert path.read_bytes() == b"mine" and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("step", ["fsync", "link", "replace"])
def test_a_kill_leaves_a_name_that_can_be_written_again(tmp_path, name, step, exists):
    path = tmp_path / name
    if exists:
        OURS.write(path, b"first")
    code = f"""
import os, pathlib, sys, leanseg.outputs
os.{step} = lambda *_: os._exit(9)
leanseg.outputs.Outputs(["one"]).write(pathlib.Path(sys.argv[1]), b"second")
"""
    root = Path(__file__).parent.parent
    assert subprocess.run([sys.executable, "-c", code, path], cwd=root).returncode == 9
    with OURS.file(path) as running:
        OURS.claim([path])
        assert len(list(tmp_path.glob("*.partial"))) == 1
        running.write(b"third")
    assert path.read_bytes().startswith(b"third")


def at_once(path, writers):
    """Whether each could write its file."""
    barrier = Barrier(len(writers))

    def write(number):
        try:
            with writers[number].file(path) as file:
                file.write(bytes([number]) * 1000)
                barrier.wait()
        except UserError:
            return False
        return True

    with ThreadPoolExecutor(len(writers)) as pool:
        return list(pool.map(write, range(len(writers))))


def test_commands_that_write_at_once(tmp_path, name):
    for number in range(10):
        path = tmp_path / f"{number}{name}"
        wrote = at_once(path, [OURS, OTHERS])
        assert sum(wrote) == 1 and [OURS.owns(path), OTHERS.owns(path)] == wrote
        path.unlink()
        assert all(at_once(path, [OURS] * 3)) and OURS.owns(path)


def test_a_disk_without_hard_links(tmp_path, name, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    OURS.write(tmp_path / name, b"first")
    assert OURS.owns(tmp_path / name)
