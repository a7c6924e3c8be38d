"""A converted model in everyday use, and `revert`."""

import copy
import io
import os
import pickle
import subprocess
import sys
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg.ops import ABN, InPlaceABN, InPlaceABNSync
from leanseg.ops.conversion import conversion_report, convert, revert
from tests.ops.conversion.checks import CHANNELS, Net, agree, basic, images, pair, residual


def conv():
    return nn.Conv2d(CHANNELS, CHANNELS, 1)


def plain():
    return nn.Sequential(conv(), nn.BatchNorm2d(CHANNELS), nn.ReLU(), conv())


def test_the_model_keeps_its_identity():
    def counting(m, x):
        m.calls += 1
        m.steps += 1
        return F.dropout(residual(m, x), 0.5, m.training) * torch.rand(())

    model = Net(counting, calls=0)
    model.register_buffer("steps", torch.zeros(()))
    model.bn2.eval()
    fired = []
    model.register_forward_hook(lambda *_: fired.append(True))
    modules, state = list(model.modules()), model.state_dict(keep_vars=True)
    values, generator = copy.deepcopy(state), torch.get_rng_state()

    assert convert(model) is model
    assert type(model) is Net and list(model.modules()) == modules
    assert isinstance(model.bn, InPlaceABN) and isinstance(model.bn, nn.BatchNorm2d)
    assert model.bn.activation == "relu"
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    torch.testing.assert_close(after, values)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.calls, fired, model.bn.training, model.bn2.training) == (0, [], True, False)
    model(images().float())
    assert (model.calls, fired) == (1, [True])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), convert])
def test_copies_and_second_conversions_still_save(clone):
    stock, converted = pair(nn.Sequential(plain(), BatchNormAct2d(CHANNELS), conv()))
    assert agree(stock, clone(converted)) < 0.7


def test_most_norms_left_alone_is_one_warning_with_the_main_reason():
    model = nn.Sequential(plain(), *(nn.BatchNorm2d(CHANNELS) for _ in range(2)))
    model.extend([nn.Tanh(), nn.BatchNorm2d(CHANNELS)])
    with pytest.warns(UserWarning, match="left 3 of 4 .* for 3: nothing to save: no later") as told:
        convert(model)
    assert len(told) == 1


@pytest.mark.filterwarnings("error")
def test_convert_sync_batchnorm_afterwards_warns_once_and_the_cure_works():
    stock, converted = pair(nn.Sequential(plain(), plain()))
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(converted)
    with pytest.warns(UserWarning, match=r"saving is gone. Call leanseg.ops.convert\(model\)"):
        assert agree(stock, converted) == 1
    agree(stock, converted)
    assert agree(stock, convert(converted)) < 0.8


@pytest.mark.filterwarnings("error")
def test_timms_convert_sync_batchnorm_warns_too():
    stock, converted = pair(nn.Sequential(conv(), BatchNormAct2d(CHANNELS), conv()))
    converted = convert_sync_batchnorm(converted)
    with pytest.warns(UserWarning, match="saving is gone"):
        assert agree(stock, converted) == 1
    assert agree(stock, convert(converted)) < 0.8


def test_report_reads_well():
    assert str(conversion_report(convert(Net(basic)))).splitlines() == [
        "1 of 2 batch norms converted",
        "    1  norm + relu",
        "1 left alone",
        "    1  it is unused, runs without gradients, or is in code that was not followed",
        "       bn2",
    ]


@pytest.mark.parametrize("holder", [None, "variable", "view"])
def test_the_input_is_overwritten_only_when_nothing_else_holds_it(holder):
    def code(m, x):
        h = m.a(x)
        m.note(h)
        h = m.bn(h)
        h = m.relu(h)
        m.note(h)
        return m.b(h).sigmoid()

    addresses, held = [], []

    def note(h):
        addresses.append(h.data_ptr())
        if holder and not held:
            held.append(h if holder == "variable" else h[:])

    model, x = convert(Net(code, note=lambda h: None)), images().float()
    model.note = note
    model(x)
    assert (addresses[0] == addresses[1]) == (holder is None)
    assert all(torch.equal(h, model.a(x)) for h in held)


def test_the_callers_tensor_is_untouched():
    model = convert(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU(), conv()))
    x = images().float().requires_grad_() * 1
    before = x.clone()
    model(x)
    assert conversion_report(model).converted and torch.equal(x, before)


@pytest.mark.parametrize("name", ["a", "bn", "b", "bn2", "c"])
def test_hooks_added_later_see_what_stock_gives(name):
    models, x, seen = pair(Net(residual, relu=nn.ReLU())), images(), ([], [])
    for model, log in zip(models, seen, strict=True):
        model.code = lambda m, x: m.c(m.relu(m.bn2(m.b(m.relu(m.bn(m.a(x))))) + x))
        module = getattr(model, name)
        module.register_forward_hook(lambda _, i, o, log=log: log.extend([i[0], i[0] == 0, o]))
        module.register_full_backward_hook(lambda _, i, o, log=log: log.extend([i[0], o[0]]))
    agree(*models, x.requires_grad_())
    torch.testing.assert_close(seen[1], seen[0])


def test_a_part_called_alone_returns_stock_values():
    stock, converted = pair(nn.Sequential(plain()[:2], nn.Sequential(nn.ReLU()), conv()))
    assert agree(stock[0], converted[0]) == 1
    assert agree(stock[:2], converted[:2]) == 1
    assert agree(stock, converted) < 0.8


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: m.b(m.bn(m.a(x)).tanh()),
        lambda m, x: m.b(F.elu(m.bn(m.a(x)))),
        lambda m, x: {"out": m.bn(m.a(x))},
        lambda m, x: m.c(F.relu(m.bn2(m.b(x)))),
        lambda m, x: m.c(F.relu(m.bn2(m.b(x)) + x.mean(0))),
        lambda m, x: m.c(torch.cat([m.bn2(m.b(x)).add_(x), x])),
    ],
)
def test_a_path_that_conversion_never_saw_runs_on_stock_operators(code):
    stock, converted = pair(Net(residual))
    stock.code = converted.code = code
    assert agree(stock, converted) == 1


def test_a_second_reader_that_conversion_never_saw_is_an_error():
    model = convert(Net(basic))
    model.code = lambda m, x: m.b(F.relu(z := m.bn(m.a(x)))) + z
    with pytest.raises(RuntimeError, match=r"read twice.*convert"):
        model(images().float())


def test_a_checkpoint_added_between_norm_and_activation_is_an_error():
    model = convert(Net(basic))
    model.code = lambda m, x: m.b(checkpoint(F.relu, m.bn(m.a(x)), use_reentrant=False))
    with pytest.raises(RuntimeError, match="checkpointing"):
        model(images().float()).sum().backward()


def test_an_error_in_forward_closes_the_scope():
    model = convert(plain())
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 1, 8, 8))
    assert type(model[:2](images().float())) is torch.Tensor


def test_compile_keeps_the_function_and_the_saving():
    stock, converted = pair(Net(residual))
    converted.compile(backend="aot_eager", fullgraph=True)
    assert agree(stock, converted) < 0.8


def test_compile_with_a_graph_break_inside_a_fused_pattern():
    def broken(m, x):
        out = m.bn(m.a(x))
        torch._dynamo.graph_break()
        out += x
        torch._dynamo.graph_break()
        return m.b(m.relu(out))

    stock, converted = pair(Net(broken))
    converted.compile(backend="aot_eager")
    assert conversion_report(converted).converted == {"bn": "norm + add + relu"}
    agree(stock, converted)


def test_export_gives_plain_batch_norm():
    stock, converted = pair(Net(residual).eval())
    x = images()
    program = torch.export.export(converted, (x,))
    assert "leanseg" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), stock(x))


def test_functional_transforms_run_on_stock_operators():
    x = images()
    stock, converted = (model.eval() for model in pair(Net(residual)))
    expected = torch.func.grad(lambda x: stock(x).sum())(x)
    torch.testing.assert_close(torch.func.grad(lambda x: converted(x).sum())(x), expected)


def test_tracing_leaves_nothing_in_the_models_containers():
    def logging(m, x):
        y = basic(m, x)
        m.log.latest = y
        m.log.history.append(y)
        return y

    log = SimpleNamespace(latest=None, history=deque())
    log.itself = log
    model = convert(Net(logging, log=log))
    assert model.log is log and log.latest is None and not log.history
    assert "bn" in conversion_report(model).converted


def test_revert_undoes_convert_exactly():
    model = plain()
    before = pickle.dumps([sorted(vars(module)) for module in model.modules()])
    assert revert(convert(model)) is model
    assert type(model[1]) is nn.BatchNorm2d
    assert not model._forward_hooks and not model._forward_pre_hooks
    assert pickle.dumps([sorted(vars(module)) for module in model.modules()]) == before


@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "identity"])
def test_revert_of_a_hand_placed_layer(kind, activation):
    layer = kind(CHANNELS, activation=activation, activation_param=0.3).double()
    norm, keys = nn.BatchNorm2d(CHANNELS).double(), list(layer.state_dict())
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
        revert(nn.Sequential(Scaled(CHANNELS)))


def test_a_reverted_model_unpickles_and_runs_without_leanseg(tmp_path):
    model = convert(nn.Sequential(plain(), InPlaceABN(CHANNELS), conv(), InPlaceABNSync(CHANNELS)))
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
        function(plain().state_dict())
