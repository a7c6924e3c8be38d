"""`deeplab_mmseg` against a plain statement of mmsegmentation's heads, and the recipe with it."""

import torch
import torch.nn.functional as F

from leanseg.config.load import load_config
from leanseg.config.saved import as_yaml, config_for
from leanseg.data.source import DataSet
from leanseg.engine.training.model import model_spec
from tests.models.networks import on_meta, small_model

RECIPE = "experiment=paper/mmseg_cityscapes"


def layer(x, module, dilation=1):
    weight, norm = module.conv.weight, module.bn
    x = F.conv2d(x, weight, padding="same", dilation=dilation)
    return F.batch_norm(x, None, None, norm.weight, norm.bias, training=True).relu()


def classify(x, head):
    return F.conv2d(F.dropout2d(x, 0.5), head.classifier.weight, head.classifier.bias)


def test_both_heads_in_training_with_dropout_of_whole_channels():
    spec = {"aux": True, "dropout": 0.5}
    model = small_model("resnet18", "deeplab_mmseg", spec=spec, norm="standard", lean=False)
    model.double()
    images, aspp = torch.randn(2, 3, 8, 304, dtype=torch.float64), model.head.aspp
    torch.manual_seed(1)
    got = model(images)

    torch.manual_seed(1)
    _, middle, high = model.backbone(images)
    maps = [layer(high, *pair) for pair in zip(aspp.branches, (1, 12, 24, 36), strict=True)]
    pooled = layer(high.mean((2, 3), keepdim=True), aspp.pooling)
    maps.append(F.interpolate(pooled, high.shape[2:], mode="bilinear"))
    torch.testing.assert_close(
        got.main, classify(layer(torch.cat(maps, 1), aspp.project), model.head)
    )
    torch.testing.assert_close(
        got.aux, classify(layer(middle, model.aux_head.refine), model.aux_head)
    )


def test_the_recipe_has_mmsegmentations_layers():
    data_set = DataSet(None, None, tuple(map(str, range(19))), ())
    model = on_meta(model_spec(load_config([RECIPE]), data_set))

    def convs(head):
        return sorted(tuple(p.shape[:3]) for p in head.parameters() if p.dim() == 4)

    branches = [(512, 2048, 1)] * 2 + [(512, 2048, 3)] * 3
    assert convs(model.head) == [(19, 512, 1), *branches, (512, 2560, 3)]
    assert convs(model.aux_head) == [(19, 256, 1), (256, 1024, 3)]


def test_a_run_of_the_recipe_with_torchvisions_head_resumes_with_it(tmp_path):
    saved = load_config([RECIPE, "model=deeplab"])
    saved.overrides = [RECIPE]
    (tmp_path / "config.yaml").write_text(as_yaml(saved))
    for more in ([], [RECIPE, "train.steps=50000"], ["model=deeplab"]):
        assert config_for([f"resume={tmp_path}", *more]).model == saved.model
