"""Code written for mapillary/inplace_abn, against float64 BatchNorm and a stock activation."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg import ops
from leanseg.ops import ABN, ABNSync, InPlaceABN, InPlaceABNSync, inplace_abn, inplace_abn_sync
from tests.ops.reference import assert_matches, bytes_left_by, error, make_layer

FIRST = 3, 1e-5, 0.1, True
LEAKY = partial(F.leaky_relu, negative_slope=0.2)
KINDS = [ABN, ABNSync, InPlaceABN, InPlaceABNSync]


def assert_applies(layer, activation):
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    norm = nn.BatchNorm1d(3).double()
    assert error(layer.double()(x.clone()), activation(norm(x))) < 1e-9
    assert error(layer.running_var, norm.running_var) < 1e-9


@pytest.mark.parametrize("kind", KINDS)
def test_older_arguments(kind):
    assert_applies(kind(3, activation="none"), torch.clone)
    assert_applies(kind(3, slope=0.2), LEAKY)
    assert_applies(kind(3, activation="elu", slope=0.2), F.elu)
    assert_applies(kind(*FIRST, "none"), torch.clone)
    assert_applies(kind(*FIRST, "relu"), F.relu)
    assert_applies(kind(*FIRST, "leaky_relu", 0.2), LEAKY)
    assert_applies(kind(*FIRST, "leaky_relu", slope=0.2), LEAKY)
    assert_applies(kind(*FIRST, "elu", activation_param=0.5), partial(F.elu, alpha=0.5))
    assert_applies(kind(*FIRST, True, "elu", slope=0.2), F.elu)
    assert_applies(kind(*FIRST, True, "leaky_relu", 0.2), LEAKY)
    assert kind(*FIRST, "relu", track_running_stats=False).running_mean is None


@pytest.mark.parametrize("kind", [ABNSync, InPlaceABNSync])
def test_older_arguments_of_the_synchronised_layers(kind):
    group = object()
    assert kind(*FIRST, "relu", 0.01, group).group is group
    assert_applies(kind(3, None, *FIRST[1:], "leaky_relu", 0.2), LEAKY)
    assert_applies(kind(3, devices=[0], slope=0.2), LEAKY)
    with pytest.warns(UserWarning, match="DistributedDataParallel"):
        assert kind(3, [0, 1], 1e-3).eps == 1e-3


@pytest.mark.parametrize(
    ("rest", "keywords", "message"),
    [
        ((), {"slope": 0.1, "activation_param": 0.2}, "older name"),
        (("leaky_relu", 0.1), {"slope": 0.2}, "older name"),
        ((True, "leaky_relu", 0.1), {"slope": 0.2}, "older name"),
        (("relu",), {"activation": "elu"}, "multiple values for argument 'activation'"),
        (
            ("elu", 1.0),
            {"activation_param": 0.5},
            "multiple values for argument 'activation_param'",
        ),
        (("relu", 0.1, None), {}, "positional arguments"),
    ],
)
def test_conflicting_arguments(rest, keywords, message):
    with pytest.raises(TypeError, match=message):
        InPlaceABN(*FIRST, *rest, **keywords)


def test_the_activation_of_a_finished_layer_can_be_none():
    layer = InPlaceABN(3)
    layer.activation = "none"
    assert layer.activation == ops.ACT_NONE
    assert_applies(layer, torch.clone)


class Functional(nn.Module):
    """Calls the function on a layer's tensors."""

    def __init__(self, layer, function=inplace_abn, *rest):
        super().__init__()
        self.layer, self.function, self.rest = layer, function, rest

    def forward(self, x, _residual=None):
        own = self.layer
        if own.training and own.track_running_stats:
            own.num_batches_tracked += 1
        tensors = own.weight, own.bias, own.running_mean, own.running_var
        settings = own.training, own.momentum, own.eps, own.activation, own.activation_param
        return self.function(x, *tensors, *settings, *self.rest)


def test_the_function_is_batch_norm(device):
    layer = make_layer(5, ("leaky_relu", 0.2), device, momentum=0.3, eps=1e-2)
    nn.init.zeros_(layer.weight[:1])
    x = torch.randn(3, 5, 4, device=device)
    assert_matches(layer, x, call=Functional(layer))
    layer.activation = "elu"
    assert_matches(layer.eval(), x, call=Functional(layer))


def test_the_function_without_tensors_or_ranks():
    x = torch.randn(3, 5, 4, dtype=torch.float64)
    y = inplace_abn_sync(x.clone(), None, None, None, None, activation="none")
    assert error(y, F.batch_norm(x, None, None, training=True)) < 1e-9


def test_the_function_keeps_only_its_output_and_leaves_its_input_alone():
    call, x = Functional(make_layer(8, ("leaky_relu", 0.2))), torch.randn(8, 8, 16, 16)
    assert bytes_left_by(lambda: call(x * 1)) < 1.1 * x.nbytes
    h = x.clone()
    call(h)
    assert torch.equal(h, x)


def test_the_function_compiles_and_exports():
    layer, x = make_layer(5), torch.randn(3, 5, 4)
    assert_matches(layer, x, call=torch.compile(Functional(layer), fullgraph=True, backend="eager"))
    exported = torch.export.export(Functional(layer).eval(), (x,)).module()
    expected = F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias)
    assert error(exported(x), expected.relu()) < 1e-6


def test_the_function_refuses_bad_arguments():
    x, ones = torch.randn(3, 5), torch.ones(5)
    for arguments, message in [
        ((x, None, None, None, None, False), "running_mean and running_var"),
        ((x, None, None, ones, None), "running_mean and running_var"),
        ((x, None, None, ones, ones, True, None), "momentum=None"),
        ((x, None, None, ones, ones, True, 0.1, 1e-5, "gelu"), "unknown activation"),
        ((x[:1], ones, ones, None, None), "more than 1 value"),
        ((x[:, :4], ones, ones, None, None), r"shape \(N, 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            inplace_abn(*arguments)
