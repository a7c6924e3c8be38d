"""torch's tools for BatchNorms, on hand-placed layers. Two ranks are in abn/test_sync.py."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from leanseg.ops import ABN, ABNSync, InPlaceABN, InPlaceABNSync, convert
from tests.ops.reference import assert_matches, error, make_layer


def network(*norm):
    torch.manual_seed(0)
    first, second = nn.Conv1d(3, 4, 1), nn.Conv1d(4, 4, 1)
    return nn.Sequential(first, nn.Sequential(*norm), second, nn.BatchNorm1d(4)).double()


@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
@pytest.mark.parametrize("wrap", [AveragedModel, convert, lambda m: pickle.loads(pickle.dumps(m))])
def test_update_bn_gives_batch_norms_statistics(kind, wrap):
    ours = network(kind(4, momentum=0.3))
    stock = network(nn.BatchNorm1d(4), nn.LeakyReLU())
    stale, *batches = torch.randn(4, 6, 3, 5, dtype=torch.float64) + 5
    ours(stale)
    ours = wrap(ours).eval()
    update_bn(batches, ours)
    update_bn(batches, stock)
    ours = getattr(ours, "module", ours)
    for name, expected in stock.state_dict().items():
        assert error(ours.state_dict()[name], expected) < 1e-9, name
    assert ours[1][0].momentum == 0.3 and not ours[1][0].training


def test_update_bn_on_a_bare_layer():
    layer, x = InPlaceABN(3), torch.randn(6, 3) + 5
    update_bn([x.clone()], layer)
    assert error(layer.running_mean, x.double().mean(0)) < 1e-6


@pytest.mark.parametrize(("kind", "synchronised"), [(ABN, ABNSync), (InPlaceABN, InPlaceABNSync)])
@pytest.mark.parametrize("tool", ["torch", "timm"])
def test_convert_sync_batchnorm_keeps_the_layer(kind, synchronised, tool):
    owner = nn.SyncBatchNorm if tool == "torch" else pytest.importorskip("timm.layers")
    layer, group = make_layer(4, ("elu", 0.5), kind=kind), object()
    model = network(layer, InPlaceABNSync(4, group="own"))
    keys = list(model.state_dict())
    model = owner.convert_sync_batchnorm(model, group)
    assert model[1][0] is layer and type(layer) is synchronised
    assert (layer.group, model[1][1].group) == (group, "own")
    assert list(model.state_dict()) == keys and not list(layer.children())
    assert_matches(copy.deepcopy(layer), torch.randn(3, 4, 5, dtype=torch.float64))


def test_convert_sync_batchnorm_warns_of_a_subclass():
    class Own(InPlaceABN):
        pass

    with pytest.warns(UserWarning, match=r"Own unsynchronised.*leanseg.ops.InPlaceABNSync"):
        assert type(nn.SyncBatchNorm.convert_sync_batchnorm(Own(4))) is Own


def test_no_other_caller_sees_a_stand_in():
    layer = InPlaceABN(4)
    model, seen = nn.Sequential(layer), []

    def convert_sync_batchnorm():  # of another library, which may put anything in its place
        return list(layer.named_children())

    model.register_forward_pre_hook(lambda model, _: seen.extend(model.modules()))
    update_bn([torch.randn(3, 4)], model)
    assert seen == [model, layer] and not convert_sync_batchnorm()


def test_a_compiled_forward_may_walk_over_the_layer():
    model = nn.Sequential(InPlaceABN(4))

    @torch.compile(backend="eager", fullgraph=True)
    def count(x):
        model[0].training = False
        return x + len(list(model.modules())) + len(list(model[0].children()))

    assert count(torch.zeros(())) == 2 and not model[0].training
