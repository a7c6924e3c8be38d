"""Every command on timm's, smp's and a user's own network."""

import json
import shlex
import sys

import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.config.network import custom_network
from leanseg.engine.records.weights import load_weights, read_info
from leanseg.errors import UserError
from tests.commands.training import evaluated, losses, small, train_on_two_ranks, write_export


class Mine(nn.Module):
    """With what real code has: a subclassed norm, tied and unused weights, an infinite mask."""

    def __init__(self, classes, width=4, dropout=0.1):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), NormAndSiLU(width))
        self.mix, self.tied, self.unused = (nn.Conv2d(width, width, 1) for _ in range(3))
        self.tied.weight = self.mix.weight
        self.norm, self.last = nn.BatchNorm2d(width), nn.Conv2d(width, classes, 1)
        self.register_buffer("floor", torch.full((1,), -torch.inf))
        self.dropout = dropout

    def forward(self, x):
        x = self.norm(self.mix(self.encoder(x))).maximum(self.floor)
        return self.last(F.dropout(self.tied(x).relu(), self.dropout, self.training))


class NormAndSiLU(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x), inplace=True)


TARGET = "+model.network._target_=tests.commands.test_external_networks.Mine"
MINE = ["model=custom", TARGET, "+model.network.classes=3"]
TIMM = ["backbone=timm", "backbone.name=test_vit", "model=deeplab_plus", "model.aux=true"]
SMP = ["backbone=timm", "backbone.name=test_efficientnet", "model=smp", "model.arch=fpn"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"))


def arguments(data, out, network, *more):
    named = "model=deeplab", "backbone=resnet18"  # or init= could not bring its own
    usual = [word for word in small(data, out, *more) if word not in named]
    return [*usual, *network]


@pytest.mark.parametrize("network", [TIMM, SMP, MINE], ids=["timm", "smp", "custom"])
@pytest.mark.long
def test_train_resume_fine_tune_and_predict(data, tmp_path, network):
    whole, cut, again = (tmp_path / name for name in ("whole", "cut", "again"))
    named = MINE if network is MINE else []
    flat = "optim.power=0", "optim.warmup_steps=0"
    assert main(["train", *arguments(data, whole, network, *flat, "train.steps=4")]) == 0
    assert main(["train", *arguments(data, cut, network, *flat, "train.steps=2")]) == 0
    assert main(["train", f"resume={cut}", "train.steps=4", "memory.recompute=max", *named]) == 0
    assert losses(cut) == losses(whole)
    summary = json.loads((whole / "summary.json").read_text())
    assert summary["skipped_steps"] == 0 and evaluated(whole, *named) == summary["miou"]

    options = f"init={whole}", "train.steps=1", "backbone.frozen=true"
    assert main(["train", *arguments(data, again, named, *options)]) == 0
    first, tuned = (load_weights(run, network=Mine(3))[0] for run in (whole, again))
    assert tuned.spec == first.spec
    torch.testing.assert_close(tuned.backbone.state_dict(), first.backbone.state_dict())

    PIL.Image.fromarray(np.zeros((75, 150, 3), np.uint8)).save(image := tmp_path / "image.png")
    words = f"weights={whole}", f"input={image}", f"out={tmp_path}/masks", "predict.tile=64"
    assert main(["predict", *words, "predict.flip=true", *named]) == 0
    assert PIL.Image.open(tmp_path / "masks/image.png").size == (150, 75)
    if network is TIMM:
        assert read_info(whole).mean == (127.5,) * 3


def test_a_custom_class_comes_only_from_the_command(data, tmp_path, capsys):
    assert main(["train", *arguments(data, tmp_path, MINE, "train.steps=1")]) == 0
    for words in (["train", f"resume={tmp_path}"], ["evaluate", f"weights={tmp_path}"]):
        assert main(words) == 2
        assert "no file may name code" in capsys.readouterr().err
    assert main(["evaluate", f"weights={tmp_path}", *MINE, "+model.network.width=5"]) == 2
    assert "arguments that it was trained with" in capsys.readouterr().err
    assert main(["train", f"resume={tmp_path}", "data.batch=3", "train.steps=2", *MINE]) == 2
    advised = shlex.split(capsys.readouterr().err.rpartition("To continue:")[2])
    assert main(["train", *advised[advised.index(f"resume={tmp_path}") :]]) == 0

    assert main(["export", f"weights={tmp_path}", *MINE]) == 0
    assert "agrees with PyTorch at 3 sizes" in capsys.readouterr().out
    Mine(3).load_state_dict(torch.load(tmp_path / "model_state_dict.pt"))


def test_a_saved_search_path_imports_nothing(data, tmp_path, monkeypatch):
    assert main(["train", *arguments(data, tmp_path, MINE, "train.steps=1")]) == 0
    (tmp_path / "their_configs").mkdir()
    (tmp_path / "their_configs/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    search, path = "hydra.searchpath=[pkg://their_configs]", tmp_path / "config.yaml"
    saved = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(saved | {"overrides": [*saved["overrides"], search]}))
    words = ["train", f"resume={tmp_path}", "train.steps=2", *MINE]
    assert main(words) == 0  # from the run's own values, which need no search path
    assert "their_configs" not in sys.modules
    assert main([*words, search]) == 0


@pytest.mark.parametrize(
    "norm", ["inplace_sync", pytest.param("standard_sync", marks=pytest.mark.slow)]
)
def test_two_ranks_equal_one_process(data, tmp_path, norm):
    network = [*MINE, "+model.network.dropout=0"]
    assert main(["train", *arguments(data, tmp_path / "one", network, "bn=standard")]) == 0
    options = f"bn={norm}", "data.batch=1", "memory.recompute=max"
    train_on_two_ranks(arguments(data, tmp_path / "two", network, *options))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)


def test_auto_sizes_and_the_note_on_the_stride(data, tmp_path, capsys):
    network = ["backbone=timm", "backbone.name=test_vit", "model=deeplab", "model.output_stride=8"]
    options = "data.batch=auto", "memory.budget=2GiB", "train.steps=1", "fit.prove=false"
    assert main(["train", *arguments(data, tmp_path, network, *options)]) == 0
    assert "cannot run at stride 8, so it uses 16" in capsys.readouterr().out


def test_only_a_new_run_refuses_a_stretched_map(data, tmp_path, capsys, monkeypatch):
    network = ["model=custom", TARGET.replace("Mine", "cropping")]
    words = ["train", *arguments(data, tmp_path, network, "train.steps=1")]
    assert main(words) == 2
    assert "masks would shift by up to 4 pixels" in capsys.readouterr().err
    with monkeypatch.context() as earlier:
        earlier.setattr("leanseg.engine.training.trainer.require_in_place", lambda _: None)
        assert main(words) == 0
    assert main(["train", f"resume={tmp_path}", "train.steps=2", *network]) == 0
    load_weights(tmp_path, network=cropping())


def cropping():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ZeroPad2d(-4))


def made_from_values():
    """As networks with stochastic depth or weights of their own are."""
    network = Mine(3, dropout=torch.linspace(0, 0.1, 2)[1].item())
    network.norm.load_state_dict(nn.BatchNorm2d(4, device="cpu").state_dict())
    network.scale = torch.ones(1, 3, 1, 1)
    network.register_forward_hook(lambda module, _, logits: logits * module.scale)
    return network


@pytest.mark.filterwarnings("error:.*meta parameter")
def test_a_network_that_is_made_from_values_can_be_estimated(data, tmp_path):
    network = ["model=custom", TARGET.replace("Mine", "made_from_values")]
    options = "memory.budget=1GiB", "fit.prove=false"
    assert main(["fit", *arguments(data, tmp_path, network, *options)]) == 0
    with torch.device("meta"):
        made = custom_network(load_config(network))
    assert made.tied.weight is made.mix.weight and made.mix.weight.is_meta


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=custom"], "_target_"),
        (["model.arch=Unet"], "add model=smp"),
        (["model=smp", "model.arch=Unett"], "Unet"),
        (["backbone.name=convnext_tiny"], "backbone=timm"),
    ],
)
def test_keys_that_need_each_other(words, message):
    with pytest.raises(UserError, match=message):
        load_config(words)
