from dataclasses import asdict
from pathlib import Path

import pytest

import leanseg.configs
from leanseg.choices import CUSTOM, SMP, TIMM
from leanseg.config.load import load_config
from leanseg.config.saved import MAY_CHANGE, as_yaml, changed_keys, config_for, read_config
from leanseg.config.schema import TrainConfig
from leanseg.config.sweep.plan import Plan
from leanseg.errors import UserError
from leanseg.models.build import NORMS
from leanseg.models.spec import BACKBONES, HEADS

CONFIGS = Path(leanseg.configs.__file__).parent


def choices(group):
    return sorted(path.stem for path in (CONFIGS / group).glob("[!_]*.yaml"))


def test_the_groups_offer_what_the_code_builds():
    assert choices("backbone") == sorted([*BACKBONES, TIMM, "auto"])
    assert choices("model") == sorted([*HEADS, SMP, CUSTOM, "auto"])
    assert choices("bn") == sorted(NORMS)
    for name in BACKBONES:
        assert (CONFIGS / "backbone" / f"{name}.yaml").read_text().endswith(f"name: {name}\n")


@pytest.mark.parametrize("group", ["model", "bn", "data", "optim"])
def test_every_choice_composes_and_survives_saving(group, tmp_path):
    for name in choices(group):
        is_own = (group, name) == ("model", CUSTOM)
        needed = ["+model.network._target_=mine.Net"] if is_own else []
        cfg = load_config([f"{group}={name}", *needed])
        assert getattr(cfg, group).name == name
        (tmp_path / "config.yaml").write_text(as_yaml(cfg), "utf-8")
        assert read_config(tmp_path / "config.yaml") == cfg


def test_the_demo_is_offline_and_real_data_starts_from_a_pretrained_resnet50():
    def essentials(*overrides):
        cfg = load_config(overrides)
        return cfg.backbone.name, cfg.model.pretrained, cfg.baseline

    assert essentials() == ("resnet18", False, "train")
    assert essentials("backbone=resnet50") == ("resnet50", False, "train")
    assert essentials("data=camvid") == ("resnet50", True, "memory")
    assert essentials("experiment=camvid_cpu") == ("resnet18", True, "train")
    assert essentials("backbone=resnet34", "experiment=camvid_cpu")[0] == "resnet34"


def test_camvid_cpu_keeps_to_its_budget_of_pixels():
    cfg = load_config(["experiment=camvid_cpu"])
    pixels = cfg.train.steps * cfg.train.accumulate * cfg.data.batch * cfg.data.crop**2
    assert cfg.model.name == "deeplab_plus" and pixels <= 500 * 8 * 256**2


def test_bn_changes_nothing_but_the_norm():
    ours, twin = load_config([]), load_config(["bn=standard"])
    assert list(changed_keys(ours, twin)) == ["bn.name"]
    assert twin.memory.lean and not load_config(["loss.fused=false"]).memory.lean


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("bn=inplce", "bn=inplace?"),
        ("backbone=resnet5", "backbone=resnet50?"),
        ("backbone.name=resnet5", "backbone=resnet50?"),
        ("experiment=camvid", "experiment=camvid_cpu?"),
        ("data.btch=2", "data.batch?"),
        ("+data.btch=2", "data.batch?"),
        ("trian.steps=2", "train.steps?"),
        ("steps=2", "train.steps?"),
        ("batch_size=2", "data.batch?"),
        ("+lr=0.1", "optim.lr?"),
        ("trainer.max_epochs=2", "train.epochs?"),
        ("imgsz=512", "data.crop?"),
        ("train.device=gpu", "Choices: auto, cpu, cuda."),
        ("data.layout=coco", "data=custom"),
        ("train.precision=bfloat16", "Choices: auto, fp32, tf32, bf16, fp16."),
        ("model.output_stride=4", "Choices: 8, 16, 32."),
        ("baseline=trian", "baseline=train?"),
        ("memory.budget=11", "11GiB"),
        ("data.batch=0", "from 1 up"),
        ("data.crop=-5", "data.crop=512"),
        ("data.crop=512,1024", "data.crop=[512,1024]"),
        ("data.crop=[512,", "[1,2]"),
        ("train.steps=1.5", "whole number"),
        ("train.compile=maybe", "true or false"),
        ("optim.lr=fast", "a number"),
        ("optim.lr=nan", "a number from 0 up"),
        ("loss.class_weights=[1,-1]", "none negative"),
        ("camvid", "key=value"),
    ],
)
def test_a_mistake_is_one_line_with_the_nearest_right_choice(override, advice):
    with pytest.raises(UserError) as error:
        load_config([override])
    assert advice in str(error.value) and "\n" not in str(error.value)
    assert override.partition("=")[0].lstrip("+").removesuffix(".name") in str(error.value)


@pytest.mark.parametrize("path", ["2024_01", "1e3", "true", "my runs/café (1), a=b", r"C:\runs\a"])
def test_paths_are_taken_as_typed(path):
    assert load_config([f"out={path}"]).out == load_config([f"hydra.run.dir={path}"]).out == path


@pytest.mark.parametrize(
    "override", ["data.foo=1", "mosaic=1", "+optim.nesterov=true", "model=fcn", "baseline=other"]
)
def test_nothing_is_guessed_from_afar(override):
    with pytest.raises(UserError) as error:
        load_config([override])
    assert "Did you mean" not in str(error.value)


def test_hydras_marks_add_and_delete():
    cfg = load_config(["+tag=a", "+lr=0.5", "optim.lr=${lr}", "out=runs/${tag}", "++seed=2"])
    assert (cfg.optim.lr, cfg.out, cfg.seed) == (0.5, "runs/a", 2)
    cfg = load_config(["~train.steps", "~data.augment", "~experiment"])
    assert (cfg.train.steps, cfg.data.augment) == ("auto", [])
    (left,) = load_config(["data=camvid", "~data.augment.0"]).data.augment
    assert left["name"] == "RandomBrightnessContrast"
    words = "model=custom", "model.network={_target_:a.B,x:1}", "model.network={_target_:a.C}"
    assert load_config(words).model.network == {"_target_": "a.C"}


def test_a_folder_of_the_users_adds_experiments(tmp_path):
    (tmp_path / "experiment").mkdir()
    mine, search = tmp_path / "experiment" / "mine.yaml", f"hydra.searchpath=['file://{tmp_path}']"
    mine.write_text("# @package _global_\ndefaults:\n  - override /bn: standard\nseed: 7\n")
    cfg = load_config([search, "experiment=mine"])
    assert (cfg.seed, cfg.bn.name) == (7, "standard")
    mine.write_text("# @package _global_\nsed: 7\n")
    with pytest.raises(UserError, match="sed"):
        load_config([search, "experiment=mine"])
    mine.write_text("# @package _global_\nresume: runs/a\n")
    with pytest.raises(UserError, match="on the command line"):
        config_for([search, "experiment=mine"])


def expand_sweeps(words):
    return [job for job, _ in Plan(words).checked(load_config)]


def test_sweeps_expand_but_lists_do_not():
    assert expand_sweeps(["seed=range(2)", "data.crop=[32,64]", "bn=inplace,standard"]) == [
        [f"seed={seed}", "data.crop=[32,64]", f"bn={bn}"]
        for seed in (0, 1)
        for bn in ("inplace", "standard")
    ]
    assert expand_sweeps(["data=glob(c*,exclude=co*)", "out=é/${seed}", "init=2024_01,1e3"]) == [
        [f"data={name}", "out=é/${seed}", f"init='{init}'"]
        for name in ("camvid", "cityscapes", "custom")
        for init in ("2024_01", "1e3")
    ]
    assert expand_sweeps(["seed=0,1", "seed=5"]) == [["seed=5"]]
    assert [job[-1] for job in expand_sweeps(["seed=5", "seed=0,1"])] == ["seed=0", "seed=1"]
    assert len(expand_sweeps(["data=glob(*)"])) == len(choices("data"))


def test_a_resume_cannot_change_which_weights_are_kept():
    fixed = {"train.ema", "train.monitor", "train.recalibrate"}
    assert not any(key.startswith(MAY_CHANGE) for key in fixed)
    others = {f"train.{key}" for key in asdict(TrainConfig())} - fixed
    assert all(key.startswith(MAY_CHANGE) for key in {*others, "train.patience"})


def test_resuming_goes_by_the_last_word_for_a_key(tmp_path):
    first = ["baseline=none", "baseline=train"]
    (tmp_path / "config.yaml").write_text(as_yaml(load_config(first)))
    assert config_for([f"resume={tmp_path}", *first]).baseline == "train"
    assert config_for([f"resume={tmp_path}", "baseline=none"]).baseline == "none"


def test_resuming_applies_only_what_is_new(tmp_path):
    first = ["data=camvid", "data.root=here", "data.batch=auto", "optim=sgd", "optim.lr=0.1"]
    saved = load_config(first)
    saved.data.batch, saved.data.root, saved.train.steps = 6, "/abs/here", 300
    (tmp_path / "config.yaml").write_text(as_yaml(saved))

    def changes(*overrides):
        return changed_keys(saved, config_for([f"resume={tmp_path}", *overrides]))

    assert changes() == changes(*first) == changes("train.steps=300", f"out={tmp_path}") == {}
    assert changes("bn=standard", "data.root=there") == {
        "data.root": ("/abs/here", "there"),
        "bn.name": ("inplace", "standard"),
    }
    assert changes("train.epochs=9")["train.steps"] == (300, "auto")
    assert changes("data.download=true") == {"data.download": (False, True)}
    assert config_for([f"+resume={tmp_path}"]) == config_for([f"resume={tmp_path}"])
    for refused in ("seed=1", "data.crop=64", "backbone=resnet18", "optim=adamw", "data=voc"):
        with pytest.raises(UserError, match="cannot change"):
            changes(refused)
    with pytest.raises(UserError, match="its own folder"):
        changes("out=elsewhere")
    with pytest.raises(UserError, match="not a run's folder"):
        config_for([f"resume={tmp_path / 'missing'}"])
