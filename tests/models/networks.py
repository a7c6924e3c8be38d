"""Networks that are quick to run, and one training pass through them."""

from unittest import mock

import torch

from leanseg import choices
from leanseg.choices import Design
from leanseg.models import build
from leanseg.models.spec import ModelSpec

SMALL_DESIGNS = {
    "resnet18": Design((1, 2, 1, 1), None, ""),
    "resnet50": Design((2, 2, 3, 2), 4, ""),
    "resnet50c": Design((1, 2, 1, 1), 4, "", groups=2, deep_stem=True),
}


def small_model(backbone="resnet50", head="deeplab", *, seed=0, spec=None, **options):
    """Fewer and thinner blocks, with scales of either sign and statistics that matter."""
    settings = {"classes": 4, "head_channels": 8, "output_stride": 8} | (spec or {})
    torch.manual_seed(seed)
    with (
        mock.patch.dict(choices.DESIGNS, SMALL_DESIGNS),
        mock.patch.dict(choices.RESNEXT_DEPTHS, {"resnext101": (2, 2, 1, 1)}),
    ):
        model = build.build_model(ModelSpec(backbone=backbone, head=head, **settings), **options)
    stir_norms(model)
    return model


@torch.no_grad()
def stir_norms(model):
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.weight.uniform_(0.3, 0.8).mul_(torch.randn_like(module.weight).sign())
            module.bias.normal_(std=0.3)
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.7, 1.3)


def on_meta(spec, **options):
    with torch.device("meta"), mock.patch("torch.nn.init.kaiming_normal_"):
        return build.build_model(spec, **options)


def loss_of(logits):
    return sum(part.double().square().mean() for part in logits if part is not None)


def train_pass(model, images, *, autocast=False):
    """The loss, every gradient, every buffer, and the next random number, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = loss_of(model(images))
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return {"loss": loss.detach(), "random": torch.rand(1), **gradients, **buffers}


def assert_same(got, expected, tolerance=0.0):
    """Each tensor to within `tolerance` of its own largest value."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        error = (got[name] - value).abs().max().item()
        assert error <= tolerance * (value.abs().max().item() + 1e-6), name
