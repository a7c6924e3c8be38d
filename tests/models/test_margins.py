"""Networks with unpadded convolutions, against where a bright patch really is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.inference.onnx_export import CHECKED_EXTERNAL, Deployed, checked_onnx
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.normalise import Normalise
from leanseg.engine.records.weights import ModelInfo, load_weights, save_weights
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.external.stretch import require_in_place
from leanseg.models.spec import ModelSpec
from leanseg.ops import conversion_report

SPEC = ModelSpec(head="custom", backbone="custom", classes=2, bands=1)
INFO = ModelInfo(SPEC, ("dark", "bright"), ((0, 0, 0), (9, 9, 9)), (0,), (1,), (64, 64))


def averaging(network):
    """Every convolution gives the mean of what it reads, so a patch blurs and does not move."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.constant_(module.weight, 1 / module.weight[0].numel())
            module.bias = None
    return network


def patch(height, width, top, left, side=16):
    image = torch.zeros(1, 1, height, width)
    image[..., top : top + side, left : left + side] = 1
    return image


def centre(maps, size):
    """The centre of mass of maps that are stretched over an image, as the loss stretches them."""
    mass = F.interpolate(maps.detach().mean(1, keepdim=True), size, mode="bilinear")[0, 0]
    sums = mass.sum(1), mass.sum(0)
    return [float(each @ torch.arange(len(each)).float() / each.sum()) for each in sums]


class ValidUnet(nn.Module):
    """Ronneberger's, with one channel. Its crop needs an even difference, so few sizes work."""

    def __init__(self, depth=4):
        super().__init__()
        self.down, self.up = (
            nn.Sequential(nn.Conv2d(inputs, 1, 3), nn.Conv2d(1, 1, 3)) for inputs in (1, 2)
        )
        self.grow, self.last, self.depth = nn.ConvTranspose2d(1, 1, 2, 2), nn.Conv2d(1, 2, 1), depth

    def forward(self, x):
        skips = []
        for _ in range(self.depth):
            skips.append(self.down(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.down(x)
        for skip in reversed(skips):
            x = self.grow(x)
            rows, columns = ((skip.shape[i] - x.shape[i]) // 2 for i in (2, 3))
            x = self.up(torch.cat([skip[..., rows:-rows, columns:-columns], x], 1))
        return self.last(x)


class Functional(nn.Module):
    """With no convolution module, and with code that takes no empty batch."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.ones(2, 1, 7, 7))

    def forward(self, x):
        return F.conv2d(x.reshape(len(x), -1).view(x.shape), self.kernel)


class Stretching(nn.Conv2d):
    def forward(self, x):
        return F.interpolate(super().forward(x), x.shape[2:], mode="bilinear")


class Pooling(nn.Conv2d):
    def forward(self, x):
        return F.max_pool2d(super().forward(x), kernel_size=9, stride=1)


class Around(nn.Module):
    """A function of the image, an unpadded convolution, and a classifier."""

    def __init__(self, function):
        super().__init__()
        self.valid, self.last, self.function = nn.Conv2d(1, 1, 17), nn.Conv2d(1, 2, 1), function

    def forward(self, x):
        return self.function(x, self.valid, self.last)


def resized(x, like, **options):
    return F.interpolate(x, like.shape[2:], mode="bilinear", **options)


def around(function):
    return lambda: Around(function)


def chain(*layers):
    return lambda: nn.Sequential(*(nn.Conv2d(1, 1, *layer) for layer in layers), nn.Conv2d(1, 2, 1))


UNPADDED = {  # and the stride of each
    "small": (chain((3,)), 1),
    "even": (chain((4,)), 1),
    "oblong": (chain(((1, 17),)), 1),
    "dilated": (chain((3, 1, 0, 6)), 1),
    "strided": (chain((3, 2), (3, 2), (3, 2)), 8),
    "thirds": (chain((9, 3)), 3),
    "partly padded": (chain((3, 2, 1), (9,)), 2),
    "transposed": (lambda: nn.ConvTranspose2d(1, 2, 9), 1),
    "functional": (Functional, 1),
    "stretching": (lambda: Stretching(1, 2, 17), 1),
    "resize, classifier": (around(lambda x, valid, last: last(resized(valid(x), x))), 1),
    "pooling": (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.AvgPool2d(9, 1)), 1),
    "functional pooling": (lambda: Pooling(1, 2, 1), 1),
    "u-net": (ValidUnet, 1),
}


@pytest.mark.parametrize("name", UNPADDED)
def test_a_patch_stays_where_it_is(name):
    make, stride = UNPADDED[name]
    model = build_model(SPEC, network=averaging(make()))
    require_in_place(model)
    for size, error in (((240, 288), 0.7), ((211, 301), max(stride / 2, 0.7))):
        inset = 80 if name == "u-net" else 24  # or its blur would leave the image
        for top, left in ((inset, inset), (size[0] - inset - 16, size[1] - inset - 16)):
            logits = model(patch(*size, top, left)).main
            assert centre(logits, size) == pytest.approx([top + 7.5, left + 7.5], abs=error)
    assert model(torch.zeros(1, 1, 2, 3)).main.numel()
    with torch.device("meta"):
        shapes = build_model(SPEC, network=make())(torch.zeros(1, 1, *size)).main
    assert shapes.shape == logits.shape


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(3, 2), nn.AvgPool2d(2)],
        [nn.Conv2d(1, 2, 16, 16)],
        [nn.Conv2d(1, 2, 4, 2, 1), nn.Conv2d(2, 2, 4, padding="same")],
        [nn.ReflectionPad2d(3), nn.Conv2d(1, 2, 7, 3)],
        [nn.Conv2d(1, 2, 3), nn.ZeroPad2d(1)],
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_ordinary_network_is_left_as_it_is(layers):
    network, x = nn.Sequential(*layers), torch.randn(1, 1, 128, 192)
    expected, keys = network(x), [f"network.{key}" for key in network.state_dict()]
    model = build_model(SPEC, network=network)
    require_in_place(model)
    torch.testing.assert_close(model(x).main, expected)
    assert list(model.state_dict()) == keys


def marker():
    """Its second class is the pixels over one half."""
    conv = nn.Conv2d(1, 2, 17)
    conv.weight.data.zero_()[1, 0, 8, 8] = 10
    conv.bias.data = torch.tensor([5.0, 0])
    return conv


def test_stored_weights_mark_the_very_pixels_in_tiles_and_flips(tmp_path):
    save_weights(tmp_path / "model.safetensors", build_model(SPEC, network=marker()), INFO)
    model, info = load_weights(tmp_path, network=marker())
    image = np.random.default_rng(0).integers(0, 2, (75, 150, 1), np.uint8)
    for options in ({}, {"tile": 64, "flip": True}):
        mask = Predictor(model, Normalise(info.mean, info.std), **options)(image)
        assert np.array_equal(mask, image[..., 0])


def test_a_softmax_after_the_resize_marks_the_very_pixels():
    network = Around(lambda x, valid, _: resized(valid(x), x).log_softmax(1))
    network.valid, image = marker(), patch(60, 75, 3, 55)
    logits = resized(build_model(SPEC, network=network)(image).main, image)
    assert torch.equal(logits.argmax(1, keepdim=True), image.long())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, valid, last: last(resized(valid(x), x) + x),
        lambda x, valid, last: last(resized(valid(x), x).add_(x)),
        lambda x, valid, last: last(valid(resized(valid(x), x))),
        lambda x, valid, last: last(F.avg_pool2d(resized(valid(x), x), 2)),
        lambda x, _, last: last(resized(x[..., 8:-8], x) + x),
    ],
)
def test_a_border_that_no_margin_restores_is_refused(function):
    with pytest.raises(UserError, match=r"shift by up to [78] pixels\. Pad its convolutions"):
        require_in_place(build_model(SPEC, network=Around(function)))


def attention(x):
    cells = F.avg_pool2d(x, 16)
    tokens = cells.flatten(2).mT
    return F.scaled_dot_product_attention(tokens, tokens, tokens).mT.view_as(cells)


@pytest.mark.parametrize(
    "context",
    [
        attention,
        lambda x: F.adaptive_avg_pool2d(x, 6),
        lambda x: F.avg_pool2d(x, x.shape[2:], 1),
        lambda x: F.avg_pool2d(x, x.shape[2] // 3),
        lambda x: F.avg_pool2d(x, 24),
        lambda x: F.max_pool2d(F.max_pool2d(x, 3, 2), 3, 2),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.conv2d(x, torch.ones(1, 1, 3, 3), None, 32, 12, 12),
    ],
)
def test_an_ordinary_context_is_not_refused(context):
    network = Around(lambda x, _, last: last(x + resized(context(x), x, align_corners=True)))
    model = build_model(SPEC, network=network)
    require_in_place(model)
    assert model.margin is None and model.network.training


@pytest.mark.long
def test_onnx_has_the_same_margin_at_odd_and_even_sizes():
    model = build_model(SPEC, network=averaging(ValidUnet(depth=1)), norm="standard").eval()
    assert checked_onnx(Deployed(model, INFO), INFO)[2] == CHECKED_EXTERNAL


def test_weights_that_were_trained_on_stretched_logits_keep_them(tmp_path):
    stored, x = nn.ModuleDict({"network": marker()}), torch.randn(1, 1, 50, 70)
    for _ in range(2):  # also once a resumed run has saved them again
        save_weights(tmp_path / "model.safetensors", stored, INFO)
        stored, _ = load_weights(tmp_path, network=marker())
        torch.testing.assert_close(stored(x).main, marker()(x))


@pytest.mark.parametrize("head", ["deeplab_plus", "smp:FPN"])
def test_every_map_of_inception_is_in_place(head):
    spec = ModelSpec(head=head, backbone="timm:inception_v3", classes=2, bands=1, head_channels=8)
    model = averaging(build_model(spec)).eval()
    assert len(conversion_report(model).converted) > 80  # of its 94 norms
    with torch.no_grad():
        maps = model.backbone(patch(160, 192, 32, 128, side=32))
        assert model(torch.zeros(1, 1, 32, 64)).main.shape[2:] == (8, 16)  # it needs 75 itself
    low, high = maps[2 if head == "smp:FPN" else 0], maps[-1]
    assert centre(low, (160, 192)) == pytest.approx([47.5, 143.5], abs=2)
    assert (low.shape[2:], high.shape[2:]) == ((40, 48), (5, 6))
