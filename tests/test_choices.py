"""Each kind of choice has one dict, and a line in it is all that a new choice needs."""

import re
from dataclasses import replace

import pytest
import torch

from leanseg import choices
from leanseg.config.help import command_help
from leanseg.config.load import load_config
from leanseg.config.saved import as_yaml, read_config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.training.model import make_model, model_spec
from leanseg.engine.training.optimiser import lr_scale
from leanseg.engine.training.step import make_step
from leanseg.errors import UserError
from leanseg.models.backbones.base import Backbone, Channels, Features
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm
from leanseg.models.pretrained import load_initial

KINDS = {
    "backbone": choices.BACKBONES,
    "model": choices.HEADS,
    "bn": choices.NORMS,
    "optim": choices.OPTIMISERS,
    "optim.schedule": choices.SCHEDULES,
    "data": choices.DATA_SETS,
    "data.layout": choices.FORMATS,
}


@pytest.mark.parametrize("key", KINDS)
def test_the_schema_the_help_and_the_errors_follow_the_dict(key):
    first = ["data=custom"] if key == "data.layout" else []
    words = re.findall(r"\w+", command_help("check" if first else "train"))
    with pytest.raises(UserError, match="is not a choice") as refusal:
        load_config([*first, f"{key}=unknown"])
    for name, entry in KINDS[key].items():
        load_config([*first, f"{key}={name}"])
        assert name in words and name in str(refusal.value)
        code = getattr(entry, "open", entry)
        assert code is None or callable(code.load() if isinstance(code, choices.Choice) else code)


class Plain(Backbone):
    channels = Channels(4, 4, 4)

    def __init__(self, *, output_stride, bands, norms):
        super().__init__()
        convs = (Conv(inputs, 4, 3, stride=2) for inputs in (bands, 4, 4))
        self.layers = torch.nn.ModuleList(ConvNorm(conv, norms) for conv in convs)

    def forward(self, images):
        low = self.layers[0](images)
        middle = self.layers[1](low)
        return Features(low, middle, self.layers[2](middle))


class Linear(Head):
    def __init__(self, spec, backbone, norms):
        super().__init__()
        self.add_classifier(backbone.channels.high, spec.classes)

    def forward(self, features):
        return self.classifier(features.high)


def test_a_new_backbone_head_and_schedule_are_one_line_each(tmp_path, monkeypatch):
    monkeypatch.setitem(choices.BACKBONES, "plain", Plain)
    monkeypatch.setitem(choices.HEADS, "linear", Linear)
    monkeypatch.setitem(choices.SCHEDULES, "halved", lambda progress, power: 0.5)
    for group, name in (("backbone", "plain"), ("model", "linear")):
        (tmp_path / group).mkdir()
        (tmp_path / group / f"{name}.yaml").write_text(f"name: {name}")
    folder = f"hydra.searchpath=['file://{tmp_path.as_posix()}']"
    words = ["backbone=plain", "model=linear", "optim.schedule=halved", "memory.recompute=max"]
    (tmp_path / "config.yaml").write_text(as_yaml(load_config([folder, *words])))
    cfg, data_set = read_config(tmp_path / "config.yaml"), open_demo((32, 32))
    model = make_model(cfg, model_spec(cfg, data_set))
    assert (type(model.backbone), type(model.head)) == (Plain, Linear)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert load_initial(model, tmp_path / "weights.pt", same_classes=True).startswith("backbone")
    step = make_step(cfg, model, data_set, torch.device("cpu"))
    assert not step([noise_batch(2, (32, 32), len(data_set.classes))]).skipped
    assert lr_scale(replace(cfg.optim, warmup_steps=0), 10, 3) == 0.5
