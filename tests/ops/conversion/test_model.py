"""A converted model in everyday use, and `revert`."""

import copy
import inspect
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn

from leanseg.ops import ABN, InPlaceABN, InPlaceABNSync, conversion_report, convert, revert
from tests.ops.conversion.checks import (
    WIDTH,
    agree,
    backward,
    blocks,
    conv,
    images,
    pair,
    share_kept,
    stack,
)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.flag, self.calls = stack(), False, 0

    def forward(self, x: torch.Tensor, *, gain: float = 1.0) -> torch.Tensor:
        self.calls += 1
        return self.body(x) * (-gain if self.flag else gain)


def test_the_model_keeps_its_identity():
    model, fired = Flagged(), []
    model.body[1].eval()
    model.register_forward_hook(lambda *_: fired.append(True))
    modules, state = list(model.modules()), model.state_dict(keep_vars=True)
    modes, signature = [module.training for module in modules], inspect.signature(model.forward)
    values, generator = copy.deepcopy(state), torch.get_rng_state()

    assert convert(model) is model
    assert type(model) is Flagged and isinstance(model.body[0][1], nn.BatchNorm2d)
    assert list(model.modules()) == modules and [module.training for module in modules] == modes
    assert inspect.signature(model.forward) == signature
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    torch.testing.assert_close(after, values)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.calls, fired) == (0, [])
    assert not model(x=images().float(), gain=0).any()
    assert (model.calls, fired) == (1, [True])


def test_example_arguments_are_accepted_and_not_run():
    model = convert(Flagged(), [images(), None], mask="anything")
    assert model.calls == 0 and len(conversion_report(model).converted) == 6


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled, convert])
def test_a_copy_follows_its_own_flag_and_still_saves(clone):
    stock, original = pair(Flagged())
    twin = clone(original)
    stock.flag = twin.flag = True
    agree(stock, twin)
    assert original.calls == (2 if twin is original else 0)
    assert share_kept(stock, twin) < 0.6


def test_the_report_lists_as_left_alone_only_what_convert_has_not_seen():
    model = nn.Sequential(convert(stack(2)), nn.BatchNorm2d(WIDTH))
    report = conversion_report(model)
    assert list(report.converted) == ["0.0.1", "0.1.1"] and list(report.left_alone) == ["1"]
    assert not report.exact_zeros
    assert str(report).startswith("2 of 3 batch norms converted")
    assert not conversion_report(convert(model)).left_alone
    assert not conversion_report(revert(model)).converted


def test_a_network_without_batch_norms_is_pointed_to_recomputing():
    with pytest.warns(UserWarning, match="recomputing") as told:
        convert(nn.Sequential(conv(), nn.GroupNorm(1, WIDTH), nn.GELU(), conv()))
    assert len(told) == 1


@pytest.mark.filterwarnings("error")
def test_an_ordinary_network_converts_and_trains_without_a_warning():
    agree(*pair(stack()))


def test_convert_sync_batchnorm_afterwards_keeps_the_saving():
    stock, converted = pair(stack())
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(converted)
    agree(stock, converted)
    assert share_kept(stock, converted) < 0.6


def test_converted_parts_of_a_converted_model():
    stock, converted = pair(nn.Sequential(stack(3), stack(3)))
    convert(converted[1])
    agree(stock, converted)
    assert share_kept(stock, converted) < 0.6


@pytest.mark.parametrize("part", [0, slice(2)], ids=["a child", "a slice"])
def test_a_part_called_alone(part):
    stock, converted = pair(stack())
    agree(stock[part], converted[part])
    agree(stock, converted)


def test_forward_called_directly():
    stock, converted = pair(stack())
    agree(stock, converted, forward=converted.forward)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    agree(*pair(blocks()), mode()(lambda model, forward: forward(images())))


def test_the_callers_tensor_is_untouched():
    model = convert(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True), conv()))
    x = images().float().requires_grad_() * 1
    before = x.clone()
    for _ in range(2):
        model(x).sum().backward(retain_graph=True)
    assert torch.equal(x, before)


class AlwaysFrozen(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight * 2, self.bias)


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), (64, 4)),
        (nn.Linear(4, 4), nn.BatchNorm1d(4), (3, 4)),
        (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, track_running_stats=False), (2, 4, 32)),
        (nn.Conv3d(4, 4, 1), nn.BatchNorm3d(4, momentum=None), (2, 4, 4, 4, 4)),
        (conv(), nn.SyncBatchNorm(4), (2, 4, 8, 8)),
        (conv(), BatchNormAct2d(4), (2, 4, 8, 8)),
        (conv(), AlwaysFrozen(4), (2, 4, 8, 8)),
        (conv(), nn.BatchNorm2d(4), (0, 4, 8, 8)),
    ],
)
def test_every_kind_of_batch_norm(layer, norm, shape):
    def use(model, forward):
        backward(y := forward(torch.randn(shape, dtype=torch.float64)))
        return y

    stock, converted = pair(nn.Sequential(layer, norm, nn.ReLU(), layer))
    for training in (True, False):
        agree(stock.train(training), converted.train(training), use)
    assert isinstance(converted[1], type(norm)) and "1" in conversion_report(converted).converted


def test_one_value_for_each_channel_is_stocks_error():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        convert(stack())(torch.randn(1, WIDTH, 1, 1))


def test_a_lazy_norm():
    stock, lazy = stack(1).double(), stack(1).double()
    lazy.load_state_dict(stock.state_dict())
    lazy[0][1] = nn.LazyBatchNorm2d(dtype=torch.float64)
    agree(stock, convert(lazy))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part():
    stock, ours = (nn.Sequential(stack(2), stack(2)).double() for _ in range(2))
    ours.load_state_dict(stock.state_dict())
    ours[1] = torch.jit.script(ours[1])
    agree(stock, convert(ours))


def with_a_graph_break(_, x):
    torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "graph breaks"])
def test_compile(whole):
    torch._dynamo.reset()
    stock, converted = pair(blocks(depth=1) if whole else blocks(with_a_graph_break, "norm", 1))
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=whole)
    agree(stock, converted, forward=compiled)
    agree(stock, converted)


def test_a_compiled_part():
    torch._dynamo.reset()
    stock, converted = pair(blocks())
    graphs = []
    converted[1].compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    agree(stock, converted)
    assert graphs


def test_revert_reaches_a_forward_that_other_code_has_wrapped():
    model = blocks().double()
    stock, inner = copy.deepcopy(model), convert(model).forward
    model.forward = lambda x: inner(x)
    assert share_kept(stock, model) < 0.7
    assert share_kept(stock, revert(model)) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_plain_batch_norm(strict):
    stock, converted = pair(blocks(depth=1).eval())
    x = images()
    program = torch.export.export(converted, (x,), strict=strict)
    assert "leanseg" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), stock(x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.func.vmap(model)(x[:, None]),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_functional_transforms(transform):
    agree(*pair(blocks().eval()), lambda _, forward: transform(forward, images()))


def test_functional_call_with_other_weights():
    def use(model, _):
        weights = {name: 2 * p for name, p in model.named_parameters()}
        backward(y := torch.func.functional_call(model, weights, images()))
        return y

    agree(*pair(blocks()), use)


def test_revert_undoes_convert_exactly():
    model = stack()
    before = [(type(module), sorted(vars(module))) for module in model.modules()]
    backward(convert(model)(images().float()))
    assert revert(model) is model
    assert [(type(module), sorted(vars(module))) for module in model.modules()] == before
    assert b"leanseg" not in pickle.dumps(model)


def test_revert_keeps_a_forward_that_the_user_had_set():
    model = stack()
    model.forward = own = lambda x: model[0](x)
    assert convert(model)(images().float()).min() == 0
    assert revert(model).forward is own


@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "identity"])
def test_revert_of_a_hand_placed_layer(kind, activation):
    layer = kind(WIDTH, activation=activation, activation_param=0.3).double()
    norm, keys = nn.BatchNorm2d(WIDTH).double(), list(layer.state_dict())
    stock = copy.deepcopy(revert(layer))
    act = {"relu": F.relu, "identity": torch.clone}.get(activation)
    act = act or (lambda z: getattr(F, activation)(z, 0.3))
    x, r = images(), images()
    assert type(stock).__module__.startswith("torch.nn") and list(stock.state_dict()) == keys
    torch.testing.assert_close(stock(x), act(norm(x)))
    torch.testing.assert_close(stock(x, residual=r), act(norm(x) + r))
    torch.testing.assert_close(stock.eval()(x, None), act(norm.eval()(x)))
    assert layer.num_batches_tracked == 0


def test_revert_refuses_to_lose_a_subclasses_forward():
    class Scaled(InPlaceABN):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.raises(ValueError, match="0 is a Scaled"):
        revert(nn.Sequential(Scaled(WIDTH)))


def test_a_reverted_model_unpickles_and_runs_without_leanseg(tmp_path):
    model = convert(nn.Sequential(stack(1), InPlaceABN(WIDTH), conv(), InPlaceABNSync(WIDTH)))
    x, r = images().float(), images().float()
    model(x)
    expected = [model.eval()(x), model[1](x.clone(), r), copy.deepcopy(model).train()(x)]
    buffer = io.BytesIO()
    torch.save((revert(model), x, r, [y.detach() for y in expected]), buffer)
    script = """
import io, sys, torch
sys.modules["leanseg"] = None
model, x, r, expected = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
torch.testing.assert_close([model(x), model[1](x, r), model.train()(x)], expected)
"""
    environment = {**os.environ, "PYTHONPATH": ""}
    command = [sys.executable, "-c", script]
    subprocess.run(command, input=buffer.getvalue(), cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("function", [convert, revert])
def test_a_state_dict_is_not_a_model(function):
    with pytest.raises(TypeError, match="got OrderedDict"):
        function(stack(1).state_dict())
