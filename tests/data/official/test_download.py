"""Downloads, from a server that each test starts on the loopback address."""

import hashlib
import io
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from leanseg.config.data import DataConfig
from leanseg.data.official import camvid, coco_stuff
from leanseg.data.official.download import Archive, fetch
from leanseg.engine.datasets.opening import open_data
from leanseg.errors import UserError
from tests.data.sources import save, save_camvid


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        yield SimpleNamespace(folder=folder, url=url, requests=requests)
        http.shutdown()


def publish(server, tree, folders, kind="zip", name="data"):
    file = server.folder / shutil.make_archive(server.folder / name, kind, tree)
    checksum = f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    return Archive(f"{server.url}/{file.name}", checksum, folders)


@pytest.fixture
def archive(server, tmp_path, request):
    [inner] = camvid.ARCHIVE.folders
    save_camvid(tmp_path / "tree" / inner)
    return publish(
        server, tmp_path / "tree", camvid.ARCHIVE.folders, getattr(request, "param", "zip")
    )


@pytest.mark.parametrize("archive", ["zip", "tar", "gztar"], indirect=True)
def test_it_downloads_only_when_asked_and_only_once(server, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(camvid, "ARCHIVE", archive)
    data = DataConfig(name="camvid", root=str(tmp_path / "new"))
    with pytest.raises(UserError, match=r"data\.download=true"):
        open_data(data, (32, 32))
    assert not server.requests and not (tmp_path / "new").exists()
    for _ in range(2):
        assert open_data(replace(data, download=True), (32, 32)).val.load(1)[1].shape == (32, 48)
    assert len(server.requests) == 1
    assert not list((tmp_path / "new/.download").glob("data*"))


def test_ranks_share_one_download(server, archive, tmp_path):
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda _: fetch(archive, tmp_path / "new"), range(3)))
    assert len(server.requests) == 1 and len(camvid.open_camvid(tmp_path / "new").train) == 2


def test_images_that_are_there_are_not_fetched_again(server, tmp_path, monkeypatch):
    for split, images in list(coco_stuff.IMAGES.items()):
        save(tmp_path / "coco" / split / "1.jpg", [[0]])
        save(tmp_path / "tree" / split / "1.png", [[91]])
        monkeypatch.setitem(coco_stuff.IMAGES, split, replace(images, url=f"{server.url}/no.zip"))
    masks = publish(server, tmp_path / "tree", coco_stuff.MASKS.folders)
    monkeypatch.setattr(coco_stuff, "MASKS", masks)
    data = DataConfig(name="coco_stuff", root=str(tmp_path / "coco"), download=True)
    assert open_data(data, (32, 32)).train.load(0)[1].tolist() == [[0]]
    assert server.requests == ["/data.zip"]


@pytest.mark.parametrize("fault", ["checksum", "cannot be unpacked", "404"])
def test_a_bad_download_leaves_no_data_set_and_can_be_retried(server, archive, tmp_path, fault):
    file = server.folder / "data.zip"
    whole = file.read_bytes()
    if fault == "404":
        file.unlink()
    else:
        file.write_bytes(whole[:300])
    if fault == "cannot be unpacked":
        archive = replace(archive, checksum=None)
    with pytest.raises(UserError, match=fault):
        fetch(archive, tmp_path / "new")
    assert not (tmp_path / "new/CamVid").exists()
    file.write_bytes(whole)
    fetch(archive, tmp_path / "new")
    assert (tmp_path / "new/CamVid/train").is_dir()


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path):
    with tarfile.open(server.folder / "data.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped"), io.BytesIO())
    with pytest.raises(UserError, match="cannot be unpacked"):
        fetch(Archive(f"{server.url}/data.tar", None, {"a": "a"}), tmp_path / "new")
    assert not list(tmp_path.rglob("escaped"))


def test_a_users_folder_is_never_overwritten(server, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(camvid, "ARCHIVE", archive)
    save_camvid(tmp_path / "mine/CamVid", ["train"])
    with pytest.raises(UserError, match="CamVid is there, but not whole"):
        open_data(DataConfig(name="camvid", root=str(tmp_path / "mine"), download=True), (32, 32))
    assert not server.requests
