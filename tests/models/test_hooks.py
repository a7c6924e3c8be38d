"""Forward hooks on leanseg's own networks, against the same network on stock operators."""

import pytest
import torch

from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec

SPEC = ModelSpec(head="deeplab", backbone="resnet18", classes=3, dropout=0.0)


def gradients(add_hooks, recompute):
    """The in-place network's gradient and stock's, in float64, with the hooks on both."""
    torch.manual_seed(0)
    x, found = torch.randn(2, 3, 48, 48, dtype=torch.float64), []
    ours = build_model(SPEC, recompute=recompute)
    stock = build_model(SPEC, norm="standard", lean=False)
    ours.load_state_dict(stock.state_dict())
    for model in (ours.double(), stock.double()):
        add_hooks(model)
        model(x)[0].square().mean().backward()
        found.append(torch.cat([one.grad.flatten() for one in model.parameters()]))
    return found


@pytest.mark.parametrize("recompute", ["none", "max"])
@pytest.mark.parametrize("name", ["conv1", "bn1"])
def test_a_hook_keeps_what_goes_from_a_convolution_to_its_norm(name, recompute):
    stored = {}

    def add(model):
        def keep(_, inputs, output):
            stored.setdefault(model, output if name == "conv1" else inputs[0])

        getattr(model.backbone.layer4[0], name).register_forward_hook(keep)

    torch.testing.assert_close(*gradients(add, recompute))
    torch.testing.assert_close(*stored.values())


@pytest.mark.parametrize("recompute", ["none", "light", "max"])
@pytest.mark.parametrize("ending", ["downsample.1", "bn1", "bn2"])
def test_a_hook_that_changes_a_norms_output_has_stocks_gradient(ending, recompute):
    def add(model):
        for name, module in model.named_modules():
            if name.endswith(ending):
                module.register_forward_hook(lambda _, __, y: 2 * y)

    torch.testing.assert_close(*gradients(add, recompute))
