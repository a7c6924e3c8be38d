"""Which norms are converted, and why the others are not. Every case also runs against stock."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg.ops import InPlaceABN
from leanseg.ops.conversion import conversion_report, convert
from scripts.conversion_table import gradient_error, run
from tests.ops.conversion.checks import CHANNELS, Net, agree, basic, images, pair, residual


def normed(m, x):
    return m.bn(m.a(x))


def relu_as_a_statement(m, x):
    out = normed(m, x)
    m.relu(out)
    return m.b(out) + m.c(out)


def shape_read_before_the_relu(m, x):
    out = normed(m, x)
    n, c, h, w = out.shape
    return m.b(F.relu(out)).view(n, c, h * w)


def input_read_again(m, x):
    h = m.a(x)
    return m.b(F.relu(m.bn(h))) + h


def branches(m, x):
    out = F.relu(normed(m, x))
    if x.sum() > 0 or x.shape[-1] % 2:
        return m.b(out)
    return {"other": m.c(out)}


def checks_its_input(m, x):
    if x.shape[1] != CHANNELS:
        raise ValueError("wrong number of channels")
    return basic(m, x)


CONVERTED = [
    ("norm + relu", basic),
    ("norm + relu", lambda m, x: m.b(torch.relu(normed(m, x)))),
    ("norm + relu", lambda m, x: m.b(normed(m, x).relu_())),
    ("norm + relu", lambda m, x: m.b(torch.relu_(normed(m, x)))),
    ("norm + leaky_relu", lambda m, x: m.b(F.leaky_relu_(normed(m, x)))),
    ("norm + elu", lambda m, x: m.b(F.elu_(normed(m, x)))),
    ("norm + add + relu", lambda m, x: m.b(normed(m, x).add_(x).relu())),
    ("norm + relu", lambda m, x: m.b(nn.ReLU()(normed(m, x)))),
    ("norm + relu", lambda m, x: m.b(F.leaky_relu(normed(m, x), 0))),
    ("norm + relu", lambda m, x: m.b(F.max_pool2d(F.dropout(F.relu(normed(m, x))), 2))),
    ("norm + relu", lambda m, x: m.b(F.relu(m.bn(m.a(m.c(F.relu(normed(m, x)))))))),
    ("norm + relu", lambda m, x: m.c(checkpoint(basic, m, x, use_reentrant=False)) + basic(m, x)),
    ("norm + relu", relu_as_a_statement),
    ("norm + relu", shape_read_before_the_relu),
    ("norm + relu", input_read_again),
    ("norm + relu", branches),
    ("norm + relu", checks_its_input),
    ("norm + leaky_relu", lambda m, x: F.leaky_relu(normed(m, x), 0.2)),
    ("norm + leaky_relu", lambda m, x: F.leaky_relu(normed(m, x), 0.2, True).square()),
    ("norm + elu", lambda m, x: m.b(F.elu(normed(m, x), alpha=0.7))),
    ("norm + add + relu", lambda m, x: m.b(F.relu(x + normed(m, x)))),
    ("norm + add + relu", lambda m, x: m.b(F.relu(torch.add(normed(m, x), x)))),
    ("norm + add + relu", lambda m, x: m.b(F.relu(normed(m, x) + m.bn2(m.c(x))))),
    ("norm + add", lambda m, x: m.b(normed(m, x) + x)),
    ("norm + add, before silu", lambda m, x: m.b(F.silu(normed(m, x) + x, inplace=True))),
    ("norm", lambda m, x: m.b(normed(m, x))),
    ("norm", lambda m, x: m.b(F.gelu(normed(m, x)))),
    ("norm, before hardswish", lambda m, x: m.b(F.hardswish(normed(m, x), True))),
    ("norm, before hardtanh", lambda m, x: m.b(nn.ReLU6(True)(normed(m, x)))),
]


@pytest.mark.parametrize(("pattern", "code"), CONVERTED)
def test_converted(pattern, code):
    stock, converted = pair(Net(code))
    assert conversion_report(converted).converted["bn"] == pattern
    assert agree(stock, converted) < 0.9
    assert agree(stock.eval(), converted.eval()) < 0.9


@pytest.mark.parametrize("code", [code for _, code in CONVERTED if code is not branches])
def test_every_spelling_survives_the_compilers_tracing(code):
    torch._dynamo.reset()
    stock, converted = pair(Net(code))
    converted.compile(backend="eager", fullgraph=True)
    if "checkpoint" in code.__code__.co_names:  # torch 2.11's compiler does not count its repeat
        stock.compile(backend="eager")
    if torch.__version__ < "2.12" and conversion_report(converted).exact_zeros:
        x = images()  # there, this back end takes no notice of a checkpoint, and holds the copy
        torch.testing.assert_close(run(converted, x)[0], run(stock, x)[0])
        assert gradient_error(stock, converted) < 1e-7
        return
    out_of_reach = {"relu_", "leaky_relu_", "elu_", "hardswish"} & set(code.__code__.co_names)
    assert agree(stock, converted) < 0.9 or out_of_reach


def output_changed(m, x):
    out = F.leaky_relu(normed(m, x))
    out[:, :2].mul_(2)
    return m.b(out)


def residual_changed(m, x):
    shortcut = m.c(x)
    out = F.relu(normed(m, x) + shortcut)
    shortcut *= 2
    return m.b(out) + m.d(shortcut)


def input_changed(m, x):
    h = m.a(x).detach()
    out = m.bn(h)
    h.detach().data.mul_(1)
    return m.b(F.relu(out))


def read_before_the_relu(m, x):
    out = normed(m, x)
    return m.b(F.relu(out)) + out


def unsafe_on_a_rare_branch(m, x):
    out = F.relu(normed(m, x))
    return out.sqrt() if x.mean() > 100 else m.b(out)


def unsafe_in_eval(m, x):
    out = F.relu(normed(m, x))
    return m.b(out) if m.training else F.normalize(out)


def stored(m, x):
    m.seen.append(F.relu(normed(m, x)))
    return m.b(m.seen[-1])


def shared_and_interleaved(m, x):
    first, second = normed(m, x), m.bn(m.c(x))
    return m.b(F.relu(second)) + m.d(F.relu(first))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


LEFT_ALONE = [
    ("model's output", lambda m, x: F.relu(normed(m, x))),
    ("model's output", lambda m, x: {"out": [F.dropout(F.relu(normed(m, x))).flatten(1)]}),
    ("read by normalize", lambda m, x: m.b(F.normalize(F.relu(normed(m, x))))),
    ("read by gt", lambda m, x: m.b(y := F.relu(normed(m, x))) * (y > 0)),
    ("read by sqrt", unsafe_on_a_rare_branch),
    ("read by normalize", unsafe_in_eval),
    ("is stored", stored),
    ("not followed", lambda m, x: m.b(Double.apply(F.relu(normed(m, x))))),
    ("not followed", lambda m, x: m.b(F.relu(Double.apply(normed(m, x))))),
    ("output is changed in place", output_changed),
    ("residual is changed in place", residual_changed),
    ("input is changed in place", input_changed),
    ("a checkpoint", lambda m, x: m.b(checkpoint(F.relu, normed(m, x), use_reentrant=False))),
    ("a checkpoint", lambda m, x: m.b(F.relu(checkpoint(normed, m, x, use_reentrant=False)))),
    ("called again", shared_and_interleaved),
    ("several places", lambda m, x: m.c(F.elu(m.bn(basic(m, x))))),
    ("no later layer keeps", normed),
    ("no later layer keeps", read_before_the_relu),
    ("no later layer keeps", lambda m, x: m.b(F.relu(torch.add(normed(m, x), x, alpha=2)))),
    ("sum's other term", lambda m, x: m.b(F.relu(normed(m, x) + m.c(x)))),
    ("keeps its input", lambda m, x: m.b(m.bn(F.relu(m.a(x))))),
    ("unused", lambda m, x: m.a(x)),
]


@pytest.mark.parametrize(("reason", "code"), LEFT_ALONE)
def test_left_alone(reason, code):
    stock, converted = pair(Net(code, seen=[]))
    assert reason in conversion_report(converted).left_alone["bn"]
    assert type(converted.bn) is nn.BatchNorm2d
    assert converted.seen == []
    assert agree(stock, converted) == 1


def test_one_relu_module_at_several_sites_and_add_in_place():
    stock, converted = pair(Net(residual))
    assert conversion_report(converted).converted == {
        "bn": "norm + relu",
        "bn2": "norm + add + relu",
    }
    assert agree(stock, converted) < 0.7


def test_a_shared_block_is_judged_by_all_its_callers():
    block = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.BatchNorm2d(CHANNELS), nn.ReLU())
    _, converted = pair(Net(lambda m, x: m.block(m.a(m.block(x))), block=block))
    assert "model's output" in conversion_report(converted).left_alone["block.1"]


def test_a_relu_inside_a_returned_object_is_an_output():
    result = dataclasses.make_dataclass("Result", ["logits", "features"])
    model = convert(Net(lambda m, x: result(m.b(y := F.relu(normed(m, x))), y)))
    assert "model's output" in conversion_report(model).left_alone["bn"]


def test_parts_of_a_model_that_cannot_be_followed():
    def loop(m, x):
        for _ in range(x.shape[0]):
            x = m.block(x)
        return F.relu(m.bn(x))

    stock, converted = pair(Net(loop, block=Net(residual)))
    report = conversion_report(converted)
    assert list(report.converted) == ["block.bn", "block.bn2"]
    assert "the model: it needs a size as a Python number" in report.left_alone["bn"]
    assert agree(stock, converted) < 0.8


def test_padding_computed_from_a_size_as_a_python_number():
    def padded(m, x):
        extra = max(3 - (int(x.shape[-1]) % 2 or 2), 0)
        return basic(m, F.pad(x, (0, extra, 0, extra)))

    stock, converted = pair(Net(padded))
    for side in (8, 9):
        assert agree(stock, converted, images(side=side)) < 0.9


def test_an_example_gives_the_structure_of_the_input():
    def each(m, batch):
        return [basic(m, x) for x in batch]

    assert not conversion_report(convert(Net(each))).converted
    stock, converted = pair(Net(each), [torch.empty(0)] * 2)
    assert agree(stock, converted, [images(), images()]) < 0.8


class OwnActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, momentum=None)
        self.activation = nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x):
        return self.activation(super().forward(x))


class AlwaysFrozen(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight * 2, self.bias
        ).relu()


@pytest.mark.parametrize("kind", [OwnActivation, AlwaysFrozen])
def test_subclass_with_its_own_forward(kind):
    stock, converted = pair(Net(lambda m, x: m.b(normed(m, x)), bn=kind(CHANNELS)))
    assert isinstance(converted.bn, kind)
    for _ in range(2):
        assert agree(stock, converted) < 0.8


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), (64, 4)),
        (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, track_running_stats=False), (2, 4, 32)),
        (nn.Conv3d(4, 4, 1), nn.BatchNorm3d(4, momentum=None), (2, 4, 4, 4, 4)),
        (nn.Conv2d(4, 4, 1), nn.SyncBatchNorm(4), (2, 4, 8, 8)),
    ],
)
def test_every_kind_of_batch_norm(layer, norm, shape):
    stock, converted = pair(nn.Sequential(layer, norm, nn.ReLU(), layer))
    for training in (True, True, False):
        x = torch.randn(shape, dtype=torch.float64)
        assert agree(stock.train(training), converted.train(training), x) < 0.8


def test_a_hook_that_would_see_a_fused_value():
    model = Net(basic)
    model.relu.register_forward_hook(lambda module, args, output: output + 1)
    stock, converted = pair(model)
    assert "a hook on relu" in conversion_report(converted).left_alone["bn"]
    agree(stock, converted)


def test_a_hand_placed_layer_may_overwrite_what_it_is_given():
    model = Net(lambda m, x: m.abn(F.elu(normed(m, x))), abn=InPlaceABN(CHANNELS))
    assert "not followed" in conversion_report(convert(model)).left_alone["bn"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_not_entered_and_still_runs():
    part = torch.jit.script(nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.BatchNorm2d(4)))
    model, x = Net(lambda m, x: m.part(basic(m, x)), part=part), images().float()
    expected = model(x)
    assert list(conversion_report(convert(model)).converted) == ["bn"]
    torch.testing.assert_close(model(x), expected)


def test_lazy_norm():
    model = convert(Net(basic, bn=nn.LazyBatchNorm2d()))
    assert "lazy" in conversion_report(model).left_alone["bn"]
    model(images().float())
    assert "bn" in conversion_report(convert(model)).converted
