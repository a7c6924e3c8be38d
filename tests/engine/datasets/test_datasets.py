import pickle
import re

import pytest
import torch

from leanseg.choices import DATA_SETS
from leanseg.config.data import crop_size
from leanseg.config.load import load_config
from leanseg.data.demo import open_demo
from leanseg.data.sampling import decoded
from leanseg.engine.datasets.opening import open_data
from leanseg.engine.training.loader_settings import LoaderSettings, training_crops
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from scripts.benchmarks import loader as benchmark_loader
from tests.data.sources import save_camvid

PUBLIC = [name for name in DATA_SETS if name not in ("demo", "custom")]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_missing_data_set_says_where_to_get_it_and_how_to_lay_it_out(name, tmp_path):
    data = load_config([f"data={name}", f"data.root={tmp_path}"]).data
    with pytest.raises(UserError, match=r"(?s)https?://.*data\.root.*\*.*\.png") as refusal:
        open_data(data, (32, 32))
    assert ("data.download=true" in str(refusal.value)) == (name not in ("cityscapes", "vistas"))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("name", ["demo", *PUBLIC])
def test_every_recipe_makes_crops(name):
    data = load_config([f"data={name}", "data.crop=[32,48]", "data.class_uniform=0"]).data
    image, mask, _ = training_crops(data, open_demo((40, 40)), crop_size(data.crop), seed=0)[3]
    assert (image.shape, mask.shape) == ((32, 48, 3), (32, 48))


def test_overrides_reach_the_crops(tmp_path, monkeypatch):
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoded, "RESERVE", 0)
    save_camvid(tmp_path)
    overrides = ["data=camvid", f"data.root={tmp_path}", "data.cache=true", "data.scale=[1,1]"]
    cfg = load_config([*overrides, "data.crop=[32,48]", "data.augment=[{name:InvertImg,p:1}]"])
    data_set = open_data(cfg.data, (32, 48))
    image, _, index = LoaderSettings(cfg, data_set, torch.device("cpu"), World()).loader.samples[0]
    assert (image == 255 - data_set.train.load(index)[0]).all()
    assert len(list(tmp_path.glob("cache/decoded/*.npy"))) == 2


@pytest.mark.parametrize(
    "override",
    [
        "data.crop=0",
        "data.crop=[512]",
        "data.crop=51.2",
        "data.crop=big",
        "data.batch=0",
        "data.scale=[2,1]",
        "data.class_uniform=2",
        "data.coarse=true",
        "data.root=photos",
    ],
)
def test_a_setting_that_makes_no_sense_is_named(override):
    with pytest.raises(UserError, match=re.escape(override.split("=")[0])):
        load_config([override])


def test_the_loader_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr(decoded, "RESERVE", 0)
    benchmark_loader.main(["--size", "64", "128", "--crop", "32", "32", "--crops", "2"])
    assert len(re.findall(r"\| \d+\.\d \|", capsys.readouterr().out)) >= 6
