"""The authors' ImageNet ResNets, which are post-activation networks under the paper's key names."""

import pytest
import torch
import torch.nn.functional as F

from leanseg.errors import UserError
from leanseg.models.pretrained import load_pretrained
from tests.models.authors import Checkpoint
from tests.models.networks import SMALL_DESIGNS, small_model


def resnet(net, x, design):
    """At stride 32. A bottleneck's stride is on its 3×3 convolution."""
    x = F.max_pool2d(net.norm("mod1.bn1", net.conv("mod1.conv1", x, 64, 7, stride=2)), 3, 2, 1)
    stages = []
    for stage, depth in enumerate(design.depths):
        for index in range(depth):
            name, stride = f"mod{stage + 2}.block{index + 1}", 2 if stage and not index else 1
            layers = [(64 << stage, 3, stride), (64 << stage, 3, 1)]
            if design.width:
                inner = design.width << stage
                layers = [(inner, 1, 1), (inner, 3, stride), (256 << stage, 1, 1)]
            y = x
            for number, layer in enumerate(layers, 1):
                y = net.conv(f"{name}.convs.conv{number}", y, *layer)
                y = net.norm(f"{name}.convs.bn{number}", y, activated=number < len(layers))
            if y.shape != x.shape:
                x = net.conv(f"{name}.proj_conv", x, y.shape[1], 1, stride)
                x = net.norm(f"{name}.proj_bn", x, activated=False)
            x = F.leaky_relu(x + y, 0.01)
        stages.append(x)
    return stages


def save(state, path):
    state = state | {"classifier.fc.weight": torch.zeros(10, 8)}
    content = {"epoch": 90, "state_dict": {f"module.{key}": state[key] for key in state}}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return str(path)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_they_load_and_give_their_authors_features(backbone, tmp_path):
    net, images = Checkpoint(), torch.randn(2, 3, 64, 64, dtype=torch.float64)
    expected = resnet(net, images, SMALL_DESIGNS[backbone])
    spec = {"activation": "leaky_relu", "output_stride": 16}
    model = small_model(backbone, spec=spec, norm="standard")
    path = save(net.state, tmp_path / "resnet.pth.tar")
    assert "|weight| + eps" in load_pretrained(model, path)
    low, middle, high = model.double().eval().backbone(images)
    # A dilated stage gives the strided one's output at every other cell.
    for got, stage in ((low, 0), (middle, 2), (high[:, :, ::2, ::2], 3)):
        torch.testing.assert_close(got, expected[stage], rtol=0, atol=1e-4)  # γ + ε is float32

    with pytest.raises(UserError, match=r"not those of a resnet50c.*backbone="):
        load_pretrained(small_model("resnet50c"), path)


def test_their_densenet_is_refused_as_one(tmp_path):
    state = dict.fromkeys(["mod1.conv1.weight", "tra2.conv.weight"], torch.zeros(1))
    with pytest.raises(UserError, match=r"DenseNet.*Use the authors' file of a ResNet"):
        load_pretrained(small_model("resnet18"), save(state, tmp_path / "densenet.pth.tar"))
