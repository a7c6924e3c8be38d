"""ReLU's tiny negatives reach only readers that cannot tell them from zeros."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18

from leanseg.ops import conversion_report, convert
from tests.ops.conversion.checks import (
    CHANNELS,
    Net,
    agree,
    basic,
    gradient_error,
    images,
    pair,
    run,
)


def hostile(code, **extra):
    """One channel of `bn` is dead and the others mostly so; b is depthwise; later biases are 0."""
    b = nn.Conv2d(CHANNELS, CHANNELS, 1, groups=CHANNELS, bias=False)
    model = Net(code, b=b, relu=nn.ReLU(), **extra).double()
    with torch.no_grad():
        model.bn.bias.copy_(torch.tensor([-10, -1, -1, -1]))
        model.c.bias.zero_()
        model.d.bias.zero_()
    return model, convert(copy.deepcopy(model))


def rectified(m, x):
    return m.relu(m.bn(m.a(x)))


def second_norm(m, y):
    return m.d(F.elu(m.bn2(y)))


def two_norms(m, x):
    return m.d(m.relu(m.bn2(m.b(rectified(m, x)))))


def as_a_shortcut(m, x):
    y = rectified(m, x)
    out = m.bn2(m.b(y))
    out += y
    return m.d(m.relu(out))


def unpooled(m, x):
    pooled, indices = F.max_pool2d(rectified(m, x), 2, return_indices=True)
    return F.max_unpool2d(m.a(pooled), indices, 2)


def added_under_a_view(m, x):
    canvas = m.b(x) * 0
    corner = canvas[..., :4]
    canvas += m.c(rectified(m, x))
    return F.relu(corner)


def sometimes_rectified(y):
    if y.shape[0] > 100:
        y.relu_()
    return y


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def squeeze_and_excite(m, x):
    y = rectified(m, x)
    return second_norm(m, m.a(y * F.relu(m.b(y.mean((2, 3), keepdim=True))).sigmoid()))


NEED_TRUE_ZEROS = [
    ("model's output", basic),
    ("read by relu", lambda m, x: m.d(F.relu(basic(m, x)))),
    ("read by relu", lambda m, x: m.d(F.relu(m.c(F.silu(F.avg_pool2d(basic(m, x), 2)))))),
    ("read by relu", lambda m, x: m.d(F.relu(0 * x - rectified(m, x)))),
    ("read by relu", squeeze_and_excite),
    ("read by relu", lambda m, x: F.interpolate(rectified(m, x), 16, mode="bicubic").relu()),
    ("read by leaky_relu", lambda m, x: m.d(F.leaky_relu(basic(m, x)))),
    ("read by normalize", lambda m, x: F.normalize(m.c(rectified(m, x)))),
    ("read by group_norm", lambda m, x: F.group_norm(basic(m, x), CHANNELS).relu()),
    ("read by max_pool2d", lambda m, x: second_norm(m, F.max_pool2d(basic(m, x), 2))),
    ("read by max_pool2d", lambda m, x: F.max_pool2d(rectified(m, x) + (x - x.data), 2).sigmoid()),
    ("read by mul", lambda m, x: second_norm(m, m.b(rectified(m, x) * 1e4))),
    ("read by mul", lambda m, x: second_norm(m, m.b(rectified(m, x) * x.detach()))),
    ("read by mul", lambda m, x: second_norm(m, m.b(rectified(m, x) * (x + 1).sigmoid_().add_(9)))),
    ("read by add", added_under_a_view),
    ("model's output", lambda m, x: m.maybe(rectified(m, x) + 0)),
    ("a norm that is left alone", lambda m, x: m.bn2(basic(m, x)).relu()),
    ("as a number", lambda m, x: m.c(rectified(m, x)).sigmoid() * int(x.shape[0])),
]


@pytest.mark.parametrize(("reason", "code"), NEED_TRUE_ZEROS)
def test_a_reader_that_could_tell_gets_true_zeros_and_the_saving_stays(reason, code):
    stock, converted = hostile(code, maybe=Apply(sometimes_rectified))
    assert reason in conversion_report(converted).exact_zeros["bn"]
    assert agree(stock, converted) < 0.95


def test_max_pool_indices_come_from_true_zeros():
    agree(*hostile(unpooled))


INDIFFERENT = [
    two_norms,
    as_a_shortcut,
    lambda m, x: second_norm(m, m.b(0.5 * rectified(m, x) * x.mean().sigmoid())),
    lambda m, x: m.c(rectified(m, x)).softmax(1),
    lambda m, x: second_norm(m, m.b(F.max_pool2d(rectified(m, x), 2))),
    lambda m, x: second_norm(m, m.b(F.interpolate(rectified(m, x), 16, mode="bilinear"))),
    lambda m, x: m.d(m.bn2(m.b(rectified(m, x).mean((2, 3), keepdim=True))).relu()),
]


@pytest.mark.parametrize("code", INDIFFERENT)
def test_indifferent_readers_need_no_copy(code):
    stock, converted = hostile(code)
    report = conversion_report(converted)
    assert "bn" in report.converted and "bn" not in report.exact_zeros
    assert agree(stock, converted) < 0.95


def test_only_a_resnets_last_relu_needs_true_zeros():
    assert list(conversion_report(convert(resnet18())).exact_zeros) == ["layer4.1.bn2"]


def replace_second_norm(model):
    model.bn2 = nn.BatchNorm2d(CHANNELS).double()


def hook_after_second_norm(model):
    model.d.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "change", [lambda model: model.bn2.eval(), replace_second_norm, hook_after_second_norm]
)
def test_the_next_norm_is_frozen_replaced_or_unfused_later(change):
    models = hostile(two_norms)
    for model in models:
        change(model)
    assert agree(*models) < 0.95


def test_the_next_norm_takes_a_path_that_conversion_never_saw():
    stock, converted = hostile(two_norms)
    stock.code = converted.code = lambda m, x: m.bn2(basic(m, x)).abs()
    agree(stock, converted)


@pytest.mark.parametrize("code", [two_norms, as_a_shortcut])
def test_float16_gets_true_zeros_and_the_saving(code):
    stock, converted = (model.half() for model in hostile(code))
    x, kept = images(side=16).half(), []
    for model in (stock, converted):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x).sum().backward()
        kept.append(sum(storages.values()))
    assert converted.bn2.bias.grad[0] == stock.bn2.bias.grad[0] == 0
    assert kept[1] < 0.8 * kept[0]


def test_the_copy_with_true_zeros_is_freed_before_backward():
    def code(m, x):
        y = rectified(m, x)
        m.note(y)
        return m.b(y)

    stock, converted = hostile(code, note=lambda y: None)
    copies, x = [], images()
    converted.note = lambda y: copies.append(weakref.ref(y.untyped_storage()))
    output = converted(x)
    assert copies[0]() is None
    output.sum().backward()
    stock(x).sum().backward()
    assert converted.b.weight.grad[0] == 0
    torch.testing.assert_close(converted.b.weight.grad, stock.b.weight.grad)


def test_a_readers_weight_changed_before_backward_is_still_an_error():
    _, converted = hostile(basic)
    output = converted(images())
    with torch.no_grad():
        converted.b.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: checkpoint(m.b, rectified(m, x), use_reentrant=True),
        lambda m, x: checkpoint(m.b, rectified(m, x), use_reentrant=False),
    ],
)
def test_true_zeros_survive_readers_that_conversion_never_saw(code):
    stock, converted = hostile(basic)
    stock.code = converted.code = code
    x = images()
    for model in (stock, converted):
        model(x).square().sum().backward()
    torch.testing.assert_close(converted(x), stock(x))
    torch.testing.assert_close(converted.a.weight.grad, stock.a.weight.grad)


def test_a_copy_changed_in_place_is_saved_as_it_then_is():
    stock, converted = hostile(basic)
    stock.code = converted.code = lambda m, x: m.b(rectified(m, x).add_(1))
    x = images()
    found = [torch.autograd.grad(m(x).square().sum(), m.b.weight) for m in (stock, converted)]
    torch.testing.assert_close(found[1], found[0])


def closed_by_sigmoid():
    conv = nn.Conv2d(CHANNELS, CHANNELS, 1)
    return convert(nn.Sequential(conv, nn.BatchNorm2d(CHANNELS), nn.ReLU(), Apply(torch.sigmoid)))


def test_a_part_called_after_an_interrupt_returns_true_zeros():
    def interrupt(x):
        assert x.min() < 0
        raise KeyboardInterrupt

    model, x = closed_by_sigmoid(), images().float()
    model[3].function = interrupt
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert model[:3](x).min() == 0
    model[3].function = torch.sigmoid
    assert pickle.loads(pickle.dumps(model))[:3](x).min() == 0
    model[3].function = interrupt
    with pytest.raises(KeyboardInterrupt):  # so the layer is in use again
        model(x)


def test_a_part_called_by_another_thread_returns_true_zeros():
    def meanwhile(y):
        thread = threading.Thread(target=lambda: lowest.append(model[:3](x).min()))
        thread.start()
        thread.join()
        return y

    model, x, lowest = closed_by_sigmoid(), images().float(), []
    model[3].function = meanwhile
    assert model(x).min() < 0 and lowest == [0]


def test_global_hooks_see_what_stock_gives():
    x, seen = images(), ([], [])
    models = hostile(two_norms)
    for model, log in zip(models, seen, strict=True):
        with register_module_forward_hook(lambda _, i, o, log=log: log.extend([o, o == 0])):
            model(x)
    torch.testing.assert_close(seen[1], seen[0])
    assert agree(*models) < 0.8


def test_a_pickle_planned_without_the_rule_gets_true_zeros():
    stock, converted = pair(Net(two_norms))
    for norm in (converted.bn, converted.bn2):
        del norm._fusion.exact, norm._fusion.absorbs
    assert conversion_report(converted).exact_zeros.keys() == {"bn", "bn2"}
    assert agree(stock, converted) < 0.8


@pytest.mark.parametrize("compiled", [False, True])
def test_a_norm_that_no_negatives_reach_takes_tiny_values_for_real(compiled):
    stock, converted = hostile(lambda m, x: m.d(m.relu(m.bn(m.a(x) * 2.0**-95))))
    x, outputs = images().double(), []
    for model in (stock, converted):
        model.bn.eps = 2.0**-200
        outputs.append(torch.compile(model, backend="eager", disable=not compiled)(x))
    assert outputs[0].std() > 0.01
    torch.testing.assert_close(*outputs)


def test_a_second_reader_behind_a_made_up_size():
    def code(m, x):
        z = m.bn(m.a(x))
        y = m.b(F.relu(z))
        return m.d(y + z if int(x.shape[1]) == CHANNELS else y)

    stock, converted = hostile(code)
    x = images()
    torch.testing.assert_close(run(converted, x)[0], run(stock, x)[0])
    assert gradient_error(stock, converted) < 1e-7
    torch.testing.assert_close(converted.state_dict(), stock.state_dict())


def test_true_zeros_where_saved_tensor_hooks_are_disabled():
    stock, converted = hostile(basic)
    x = images().double()
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        torch.testing.assert_close(converted(x), stock(x))
