"""Every overlay under experiment/paper builds, and each of their networks makes a step."""

import math
from importlib.resources import files

import pytest
import torch

from leanseg.config.load import load_config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.training.model import make_model, model_spec
from leanseg.engine.training.step import make_step

FOLDER = files("leanseg.configs") / "experiment" / "paper"
RECIPES = sorted(f.name.removesuffix(".yaml") for f in FOLDER.iterdir() if f.name[0] != "_")
# Total batch and crop: standard, larger batch, larger crop.
TABLE = {
    "resnext101_cityscapes": ((16, 512), (28, 512), (16, 672)),
    "resnext101_coco_stuff": ((16, 480), (24, 480), (16, 600)),
    "wide_resnet38_cityscapes": ((20, 512), (28, 512), (20, 640)),
    "wide_resnet38_coco_stuff": ((20, 496), (28, 496), (20, 576)),
}
ARMS = {
    "standard": ("standard", 0),
    "batch": ("inplace", 1),
    "crop": ("inplace", 2),
    "sync": ("inplace_sync", 2),
}


def test_every_cell_of_the_table_has_an_overlay():
    assert {f"{column}_{arm}" for column in TABLE for arm in ARMS} < set(RECIPES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_builds_with_the_papers_settings(recipe):
    cfg = load_config([f"experiment=paper/{recipe}"])
    with torch.device("meta"):
        model = make_model(cfg, model_spec(cfg, open_demo((32, 32))))
    assert model.spec.backbone == cfg.backbone.name and cfg.model.pretrained is True
    column, _, arm = recipe.rpartition("_")
    if arm in (*ARMS, "best"):
        assert f"{cfg.backbone.name}_{cfg.data.name}" == column
        assert (cfg.model.name, cfg.model.output_stride) == ("deeplab_mapillary", 8)
        assert (cfg.optim.name, cfg.optim.head_multiplier) == ("sgd", 1)
        assert cfg.optim.lr == (0.0035 if "vistas" in recipe else 0.0025)
        assert (cfg.bn.activation, cfg.data.scale, len(cfg.data.augment)) == (
            "leaky_relu",
            [0.7, 2],
            1,
        )
        assert cfg.data.class_uniform == (arm == "best")
        assert "# unconfirmed" in (FOLDER / f"{recipe}.yaml").read_text("utf-8")
    if arm in ARMS:
        norm, row = ARMS[arm]
        assert (cfg.bn.name, (4 * cfg.data.batch, cfg.data.crop)) == (norm, TABLE[column][row])


@pytest.mark.parametrize(
    "recipe",
    [
        "resnext101_cityscapes_batch",
        "resnext152_cityscapes_best",
        "wide_resnet38_vistas_best",
        "mmseg_cityscapes",
        "camvid_small",
    ],
)
@pytest.mark.long
def test_each_network_makes_a_step(recipe):
    cfg = load_config([f"experiment=paper/{recipe}", "train.precision=fp32", "train.device=cpu"])
    data_set = open_demo((32, 32))
    model = make_model(cfg, model_spec(cfg, data_set))
    stem = next(model.backbone.parameters())
    before = stem.detach().clone()
    step = make_step(cfg, model, data_set, torch.device("cpu"))
    result = step([noise_batch(2, (32, 32), len(data_set.classes), 3, torch.uint8)], 1.0)
    assert math.isfinite(result.loss) and not result.skipped
    assert not torch.equal(stem, before)
