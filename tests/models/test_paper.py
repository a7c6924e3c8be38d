"""The paper's networks: their sizes, and their function when loaded from the authors' format."""

import hashlib

import pytest
import torch
import torch.nn.functional as F

from leanseg.errors import UserError
from leanseg.models.heads.mapillary import sliding_average
from leanseg.models.pretrained import load_initial, load_pretrained
from leanseg.models.spec import ModelSpec
from leanseg.models.weights import foreign
from tests.models.networks import on_meta, small_model


@pytest.mark.parametrize(
    ("backbone", "in_backbone", "in_head"),
    [
        ("wide_resnet38", 105_070_912, 30_739_456),
        ("resnext101", 40_853_312, 15_535_104),
        ("resnext152", 56_110_912, 15_535_104),
    ],
)
def test_parameter_counts(backbone, in_backbone, in_head):
    def size(module):
        return sum(p.numel() for p in module.parameters())

    model = on_meta(ModelSpec(head="deeplab_mapillary", backbone=backbone, classes=19))
    assert size(model.backbone) == in_backbone
    assert size(model.head) - size(model.head.classifier) == in_head
    with pytest.raises(UserError, match=r"mapillary/inplace_abn.*model\.pretrained=FILE"):
        load_pretrained(model, True)


def test_wide_resnet38_is_laid_out_as_published():
    net = on_meta(ModelSpec(backbone="wide_resnet38", classes=2, output_stride=8)).backbone
    stages = [list(getattr(net, f"mod{number}")) for number in range(2, 8)]
    assert [[b.convs.conv1.stride[0] for b in stage] for stage in stages] == [
        [1, 1, 1], [1, 1, 1], [2, 1, 1, 1, 1, 1], [1, 1, 1], [1], [1]
    ]  # fmt: skip
    assert [stage[0].convs.conv2.dilation[0] for stage in stages] == [1, 1, 1, 2, 4, 4]
    dropouts = [
        [m.p for m in stage[0].modules() if isinstance(m, torch.nn.Dropout2d)] for stage in stages
    ]
    assert dropouts == [[], [], [], [], [0.3], [0.5]]


def padded_average(x, size):
    height, width = min(size, x.shape[2]), min(size, x.shape[3])
    padding = (width - 1) // 2, width // 2, (height - 1) // 2, height // 2
    return F.pad(F.avg_pool2d(x, (height, width), stride=1), padding, mode="replicate")


@pytest.mark.parametrize("size", [1, 4, 5, 9, 84])
def test_sliding_average_repeats_the_edges(size):
    x = torch.randn(2, 3, 7, 12, dtype=torch.float64)
    torch.testing.assert_close(sliding_average(x, size), padded_average(x, size))


def authors_network(state, x, window):
    """ResNeXt and the head in evaluation, straight from a checkpoint's tensors."""

    def norm(name, x):
        mean, var, weight, bias = (
            state[f"{name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        return F.leaky_relu(F.batch_norm(x, mean, var, weight.abs() + 1e-5, bias), 0.01)

    def conv(name, x, stride=1, dilation=1, groups=1):
        weight = state[f"{name}.weight"]
        return F.conv2d(
            x, weight, None, stride, dilation * (weight.shape[2] // 2), dilation, groups
        )

    x = norm("mod1.bn1", conv("mod1.conv1", x, 2))
    x = F.max_pool2d(conv("mod1.conv3", norm("mod1.bn2", conv("mod1.conv2", x))), 3, 2, 1)
    for stage, depth, dilation in [(2, 2, 1), (3, 2, 1), (4, 1, 2), (5, 1, 4)]:
        for index in range(1, depth + 1):
            block, stride = f"mod{stage}.block{index}", 2 if (stage, index) == (3, 1) else 1
            y = norm(f"{block}.bn1", x)
            x = conv(f"{block}.proj_conv", y, stride) if index == 1 else x
            y = norm(f"{block}.convs.bn2", conv(f"{block}.convs.conv1", y, stride))
            y = norm(f"{block}.convs.bn3", conv(f"{block}.convs.conv2", y, 1, dilation, 64))
            x = x + conv(f"{block}.convs.conv3", y)
    x = norm("bn_out", x)
    maps = [conv(f"map_convs.{i}", x, 1, rate) for i, rate in enumerate((1, 12, 24, 36))]
    context = norm("global_pooling_bn", conv("global_pooling_conv", padded_average(x, window)))
    x = conv("red_conv", norm("map_bn", torch.cat(maps, 1))) + conv("pool_red_conv", context)
    return F.conv2d(norm("red_bn", x), state["classifier.weight"], state["classifier.bias"])


def paper_model(**options):
    spec = {"activation": "leaky_relu", "pooling_size": 6}
    return small_model("resnext101", "deeplab_mapillary", spec=spec, **options)


def uncounted(module):
    return {k: v for k, v in module.state_dict().items() if "num_batches_tracked" not in k}


@pytest.fixture(scope="module")
def donor():
    return paper_model(seed=5)


@pytest.mark.parametrize("norm", ["inplace", "standard"])
def test_a_segmentation_checkpoint_gives_its_authors_logits(donor, tmp_path, norm):
    body, head = uncounted(donor.backbone), uncounted(donor.head)
    images = torch.randn(1, 3, 20, 300)
    expected = authors_network(body | head, images, window=6)
    head = {key: value for key, value in head.items() if not key.startswith("classifier.")}
    parts = {"body": body, "head": head, "cls": uncounted(donor.head.classifier)}
    torch.save({"state_dict": parts}, tmp_path / "vistas.pth.tar")
    model = paper_model(norm=norm)
    assert "|weight| + eps" in load_initial(model, tmp_path / "vistas.pth.tar", same_classes=True)
    torch.testing.assert_close(model.eval()(images).main, expected, rtol=1e-4, atol=1e-6)


def test_an_imagenet_checkpoint_keeps_its_signs_only_if_it_used_standard_bn(
    donor, tmp_path, monkeypatch
):
    state = uncounted(donor.backbone) | {"classifier.fc.weight": torch.zeros(10, 2048)}
    path = tmp_path / "resnext101.pth.tar"
    checkpoint = {"epoch": 90, "state_dict": {f"module.{k}": v for k, v in state.items()}}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    model, signed = small_model("resnext101"), donor.backbone.bn_out.weight
    assert "bn.activation=leaky_relu, not relu" in load_pretrained(model, str(path))
    assert torch.equal(model.backbone.bn_out.weight, signed.abs() + 1e-5)
    assert torch.equal(model.backbone.mod1.conv1.weight, donor.backbone.mod1.conv1.weight)

    md5 = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setattr(foreign, "AUTHORS_STANDARD_BN_MD5", md5)
    load_pretrained(model, str(path))
    assert torch.equal(model.backbone.bn_out.weight, signed)
