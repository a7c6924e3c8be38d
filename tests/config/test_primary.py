"""--config-path: a user's own primary config, or a run's saved one. And a caller's own Hydra."""

import logging
import sys
from dataclasses import asdict

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from leanseg.cli import main
from leanseg.config.load import load_config, typed_keys
from leanseg.config.saved import as_yaml, changed_keys, config_for, evaluation_config, read_config
from leanseg.errors import UserError
from tests.commands.training import losses, small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")
NETWORK = ["model=custom", "+model.network._target_=mine.Net", "+model.network.width=4"]


def save(folder, *overrides, **entries):
    cfg = load_config(overrides)
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(cfg) | entries))
    return cfg


def repeat(folder, *overrides):
    return config_for([f"--config-path={folder}", "out=new", *overrides])


def test_a_repeat_of_a_resumed_run_has_its_losses_and_resumes_too(tmp_path, capsys):
    data = write_export(tmp_path / "data")
    first, second = tmp_path / "first", tmp_path / "second"
    flat = "optim.power=0", "optim.warmup_steps=0", "train.epochs=9"  # the steps beat the epochs
    assert main(["train", *small(data, first, *flat, "train.steps=1")]) == 0
    assert main(["train", f"resume={first}", "train.steps=2"]) == 0
    again = ["train", "--config-path", str(first), "--config-name", "config"]
    for out, advice in ([], "add out=NEW"), ([f"out={first}"], "already holds a run"):
        assert main([*again, *out]) == 2
        assert advice in capsys.readouterr().err
    assert main([*again, f"hydra.run.dir={second}"]) == 0
    assert losses(second) == losses(first) and len(losses(first)) == 2
    first.rename(tmp_path / "gone")
    assert main(["train", f"resume={second}", "train.steps=3"]) == 0
    assert len(losses(second)) == 3


def test_a_repeat_changes_only_what_its_further_overrides_do(tmp_path):
    saved = save(tmp_path, "data=camvid", "optim=sgd", "bn.frozen=true", "data.batch=3", "seed=4")

    def changes(*overrides):
        return {k: new for k, (_, new) in changed_keys(saved, repeat(tmp_path, *overrides)).items()}

    assert changes() == changes("optim=sgd", "data=camvid") == {}
    assert changes("bn=standard", "seed=1") == {"bn.name": "standard", "seed": 1}
    assert changes("loss.fused=false") == {"loss.fused": False, "memory.lean": False}
    assert changes("optim=adamw")["optim.lr"] == 2e-4
    assert changes("experiment=camvid_cpu")["model.name"] == "deeplab_plus"
    assert repeat(tmp_path, "data=custom").data == load_config(["data=custom"]).data
    assert "model.aux" in typed_keys(repeat(tmp_path))  # so the model of init= does not change it

    saved = save(tmp_path, "backbone=timm", "backbone.name=vgg11", "model=smp", "model.arch=FPN")
    assert changes("backbone.name=vgg13") == {"backbone.name": "vgg13"}
    assert changes("backbone=resnet50") == {
        "backbone.name": "resnet50",
        "backbone.source": "leanseg",
    }
    assert changes("model=deeplab") == {"model.name": "deeplab", "model.arch": None}
    assert changes("train.epochs=2") == {"train.epochs": 2, "train.steps": "auto"}


def test_a_repeat_takes_an_older_file_and_its_text_as_it_is(tmp_path):
    values = asdict(load_config(["data=custom"]))
    values["data"]["classes"] = names = ["${seed}", r"a\${b}", "${oc.env:HOME}"]
    del values["loss"]["focal"], values["from_python"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    cfg = repeat(tmp_path, "bn=standard")
    assert (cfg.data.classes, cfg.loss.focal) == (names, 0)
    (tmp_path / "config.yaml").write_text(as_yaml(cfg))
    assert read_config(tmp_path / "config.yaml") == cfg


def test_a_repeated_network_comes_only_from_the_command(tmp_path):
    saved = save(tmp_path, *NETWORK)
    for given in ([], NETWORK[:2]):
        with pytest.raises(UserError, match=r"no file may name code.*network\.width"):
            repeat(tmp_path, *given)
    assert repeat(tmp_path, *NETWORK[1:]).model == saved.model

    save(tmp_path, *NETWORK, from_python=["network"])
    assert repeat(tmp_path).from_python == ["network"]  # training asks for the object
    with pytest.raises(UserError, match="no file may name code"):
        load_config([f"--config-path={tmp_path}"])
    with pytest.raises(UserError, match="no file may name code"):
        repeat(tmp_path, "~from_python")


def test_a_runs_folder_cannot_reach_hydra(tmp_path, monkeypatch):
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    block = {"hydra": {"searchpath": ["pkg://planted"]}}
    for entries in (block, {"defaults": ["other"]}):
        save(tmp_path, **entries)
        with pytest.raises(UserError, match="not the config of a run"):
            repeat(tmp_path)

    (tmp_path / "other.yaml").write_text(yaml.safe_dump({"defaults": ["base_config"], **block}))
    save(tmp_path, overrides=[f"--config-path={tmp_path}", "--config-name=other"])
    assert config_for([f"resume={tmp_path}", "train.steps=7"]).train.steps == 7

    (tmp_path / "other.yaml").replace(tmp_path / "config.yaml")
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(UserError, match="not the config of a run"):
        repeat(tmp_path)
    assert "planted" not in sys.modules


def test_a_users_primary_config_has_our_groups_and_its_own(tmp_path):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim/slow.yaml").write_text("defaults: [sgd, _self_]\nlr: 1e-5")
    mine, where = tmp_path / "config.yaml", f"--config-path={tmp_path}"
    mine.write_text(
        "defaults: [base_config, override data: camvid, _self_]\n"
        "seed: 7\nhydra: {run: {dir: 'runs/${seed}'}}"
    )
    cfg = config_for([where, "optim=slow", "bn=standard"])
    assert (cfg.data.crop, cfg.optim.name, cfg.optim.lr, cfg.out) == (352, "sgd", 1e-5, "runs/7")
    assert load_config(cfg.overrides) == cfg  # as `compare` and `fit` need

    mine.write_text("defaults: [data: custom, _self_]\ntop: /a\ndata: {root: '${top}/b'}")
    cfg = config_for([where, "top=/c", "bn=standard", "data.val=test"])
    assert (cfg.data.root, cfg.bn.name, cfg.data.val) == ("/c/b", "standard", "test")

    for text, advice in {
        "defaults: [base_config, _self_]\nepochs: 3": "train.epochs?",
        "data: {name: camvid, btch: 3}": "data.batch?",
        "data: {name: camvid}\nsed: 3": "seed?",
        "seed: 3": "base_config",
        "defaults: [config]": "base_config",
        "seed: [": "line 1",
    }.items():
        mine.write_text(text)
        with pytest.raises(UserError) as error:
            config_for([where])
        assert advice in str(error.value) and "\n" not in str(error.value)


def test_a_callers_own_hydra_is_left_as_it_was(tmp_path, monkeypatch):
    def state():
        return (
            GlobalHydra.instance().hydra,
            HydraConfig.instance().cfg,
            hydra.version.getbase(),
            dict(ConfigStore.instance().repo),
            dict(BaseContainer._resolvers),
            list(logging.getLogger().handlers),
        )

    save(tmp_path, "data=camvid")
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    for name in ("schema", "config"):
        ConfigStore.instance().store(name=name, node={"theirs": 1})
    with hydra.initialize(version_base="1.2", config_path=None):
        OmegaConf.register_new_resolver("now", lambda _: "theirs", replace=True)
        OmegaConf.register_new_resolver("seven", lambda: 7)
        before = state()
        assert load_config(["seed=${seven:}", "hydra.run.dir=${now:a}"]).out == "a"
        assert config_for([f"resume={tmp_path}", "train.steps=3"]).train.steps == 3
        assert evaluation_config([f"weights={tmp_path}", "hydra.run.dir=b"]).out == "b"
        with pytest.raises(UserError):
            load_config(["bn=none"])
        assert state() == before
        assert hydra.compose("schema") == {"theirs": 1}
