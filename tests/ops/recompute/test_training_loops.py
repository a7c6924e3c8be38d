"""Whatever happens around a forward pass, the results are stock's in every setting."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks, save_on_cpu
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from leanseg.ops import convert, recomputing
from scripts.benchmarks.conversion import gradient_error
from tests.ops.conversion.checks import (
    WIDTH,
    agree,
    backward,
    blocks,
    conv,
    every_setting,
    forward_in,
    images,
    pair,
    same_as_stock,
    stack,
    step,
    varied,
)


def with_dropout():
    return blocks(lambda m, x: F.dropout(x, 0.3, m.training))


def other_sizes(model, forward):
    return [step(model, forward, side=side) for side in (8, 5, 12)]


def eval_and_train(model, forward):
    return [step(model.train(training), forward) for training in (False, True)]


def two_forwards(model, forward):
    outputs = forward(images()), forward(images(side=6))
    backward(outputs)
    return outputs


def backwards_in_the_forwards_order(model, forward):
    outputs = forward(images()), forward(images())
    for y in outputs:
        backward(y)
    return outputs


def two_backwards(model, forward):
    y = forward(images())
    backward(y, retain_graph=True)
    backward(y)
    return y


def one_gradient_at_a_time(model, forward):
    loss = forward(images()).square().sum()
    weights = [model[index].conv1.weight for index in (2, 0, 1)]
    return [torch.autograd.grad(loss, weight, retain_graph=True) for weight in weights]


def double_backward(model, forward):
    x = images().requires_grad_()
    (slope,) = torch.autograd.grad(forward(x).square().sum(), x, create_graph=True)
    backward(slope)
    return slope, x.grad


def partly_frozen(model, forward):
    model[0].requires_grad_(False)
    model[1].bn1.requires_grad_(False).eval()
    backward(y := forward(images()))
    return y


def with_an_optimiser(model, forward):
    found = step(model, forward)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return found


def backward_in_another_thread(model, forward):
    y = forward(images())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.square().sum().backward).result()
    return y


def offloaded(model, forward):
    with save_on_cpu():
        return step(model, forward)


@every_setting
@pytest.mark.parametrize(
    "use",
    [
        other_sizes,
        eval_and_train,
        two_forwards,
        backwards_in_the_forwards_order,
        two_backwards,
        one_gradient_at_a_time,
        double_backward,
        partly_frozen,
        with_an_optimiser,
        backward_in_another_thread,
        offloaded,
    ],
)
def test_a_way_to_train(use, setting):
    same_as_stock(with_dropout(), setting, use)


def test_where_saved_tensor_hooks_are_disabled():
    with disable_saved_tensors_hooks("not here"):
        same_as_stock(blocks(), "convert")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_converted_model(reentrant):
    def use(model, forward):
        return step(model, lambda x: checkpoint(forward, x, use_reentrant=reentrant))

    same_as_stock(with_dropout(), "convert", use)


def test_two_forwards_in_one_recomputing_block():
    stock, ours = pair(with_dropout())

    def use(model, forward):
        with recomputing(model, "max") if model is ours else nullcontext():
            outputs = forward(images()), forward(images())
        backward(outputs)
        return outputs

    agree(stock, ours, use)


@every_setting
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_with_two_forwards(wrap, setting):
    model = stack(3)
    for unit in model[:-1]:
        wrap(unit[0])
    same_as_stock(model, setting, two_forwards)


class Features(nn.Module):
    """Stock saves neither its input, its buffer, its biases nor the feature map it returns."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.rest = conv(), nn.BatchNorm2d(WIDTH), stack(3)
        self.register_buffer("offset", torch.ones(WIDTH, 1, 1))

    def forward(self, x):
        features = self.norm(self.first((x + self.offset).relu()))
        return features, self.rest(features.relu())


CHANGES = {
    "the input": lambda model, x, features: x.mul_(2),
    "the input, through NumPy": lambda model, x, features: x.numpy().fill(0),
    "a buffer": lambda model, x, features: model.offset.add_(1),
    "a feature map": lambda model, x, features: features.mul_(-2),
    "a feature map's data": lambda model, x, features: features.data.zero_(),
    "a convolution's bias": lambda model, x, features: model.rest[0][0].bias.data.add_(1),
    "a norm's bias": lambda model, x, features: model.rest[0][1].bias.detach().add_(1),
}


@every_setting
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_forward_and_backward_that_stock_allows(name, setting):
    def use(model, forward):
        x = images()
        features, y = forward(x)
        CHANGES[name](model, x, features)
        backward([features, y])
        return features, y

    same_as_stock(Features(), setting, use)


@every_setting
@pytest.mark.parametrize("name", ["1.conv2.weight", "the input"])
def test_a_change_between_forward_and_backward_that_stock_refuses(name, setting):
    model = blocks().double()
    forward = forward_in(setting, model)
    for _ in range(2):
        x = images()
        y = forward(x)
        (x if name == "the input" else model.get_parameter(name)).detach().add_(1)
        with pytest.raises(RuntimeError, match=r"modified by an in-?place operation"):
            backward(y)


@every_setting
def test_a_write_to_a_relus_output_which_stock_refuses_gives_the_true_gradient(setting):
    stock, ours = (blocks(code).double() for code in (lambda m, x: x * 2, lambda m, x: x.mul_(2)))
    ours.load_state_dict(stock.state_dict())
    agree(stock, ours, forward=forward_in(setting, ours))


class Root(nn.Module):
    def forward(self, x):
        return x.relu().sqrt()


@every_setting
@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "flag", True),
        lambda block: setattr(block, "relu", Root()),
        lambda block: setattr(block, "bn1", nn.BatchNorm2d(WIDTH).double()),
        lambda block: nn.init.zeros_(block.bn2.weight),
    ],
    ids=["flag", "activation", "norm", "gamma"],
)
def test_a_model_that_changes_after_its_first_pass(change, setting):
    def use(model, forward):
        found = step(model, forward)
        change(model[1])
        return found

    same_as_stock(blocks(lambda m, x: x + (x == 0) if m.flag else x), setting, use)


@every_setting
@pytest.mark.parametrize("name", ["conv1", "bn1", "relu", "bn2"])
def test_hooks_fire_once_and_see_and_change_what_they_do_in_stock(name, setting):
    def use(model, forward):
        seen, (first, second, third) = [], (getattr(block, name) for block in model[:3])
        with (
            first.register_forward_hook(lambda _, x, y: seen.extend([y, x[0]])),
            second.register_forward_hook(lambda _, x, y: 2 * y),
            third.register_forward_pre_hook(lambda _, x: x[0] - 0.5),
            model[2].bn1.register_full_backward_hook(lambda _, dx, dy: seen.extend([*dx, *dy])),
        ):
            return seen, step(model, forward)

    same_as_stock(blocks(), setting, use)


@every_setting
def test_a_global_hook_and_retained_gradients(setting):
    def use(model, forward):
        seen = []

        def store(module, inputs, y):
            y.retain_grad()
            seen.append(y)

        with register_module_forward_hook(store):
            step(model, forward)
        return seen, [y.grad for y in seen]

    same_as_stock(stack(3), setting, use)


def with_a_branch_on_dtype():
    return varied(blocks(lambda m, x: x + (x == 0) if x.element_size() == 2 else x + 0)).float()


def autocast_steps(model, forward, dtype):
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        with torch.autocast("cpu", dtype):
            y = forward(images(side=16).float())
        backward(y)
    return y


@pytest.mark.parametrize("level", ["lean", "light", "max"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_recomputing_under_autocast_gives_stocks_bits(dtype, level):
    stock = with_a_branch_on_dtype()
    ours = copy.deepcopy(stock)
    found = autocast_steps(ours, forward_in(level, ours), dtype)
    assert torch.equal(found, autocast_steps(stock, stock, dtype))
    assert gradient_error(stock, ours) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_convert_under_autocast_is_as_accurate_as_stock(dtype):
    stock = varied(blocks()).float()
    ours, exact = convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    assert autocast_steps(ours, ours, dtype).dtype == autocast_steps(stock, stock, dtype).dtype
    autocast_steps(exact, lambda x: exact(x.double()), dtype)
    assert gradient_error(exact, ours) < 2 * gradient_error(exact, stock)


def test_convert_follows_a_branch_that_only_autocast_takes():
    stock = with_a_branch_on_dtype()
    ours = convert(copy.deepcopy(stock))
    found, expected = (autocast_steps(model, model, torch.bfloat16) for model in (ours, stock))
    assert (found - expected).norm() < 0.1 * expected.norm()


@every_setting
def test_adam_leaves_the_weights_that_read_a_dead_layer_alone(setting):
    model = stack(2)
    model[0][1].bias.data.fill_(-10)
    model[1][1].bias.data.fill_(0.1)
    before, forward = model[1][0].weight.clone(), forward_in(setting, model)
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(3):
        backward(forward(images().float()))
        optimiser.step()
    assert torch.equal(model[1][0].weight, before)


@every_setting
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_in_forward_leaves_no_mode_or_hook_behind(error, setting):
    def fail(block, x):
        if block.flag:
            raise error
        return x

    def use(model, forward):
        model[1].flag = True
        with pytest.raises(error):
            forward(images())
        model[1].flag = False
        assert not _get_current_dispatch_mode_stack() and not _get_current_function_mode_stack()
        with disable_saved_tensors_hooks("some are still installed"):
            assert torch.is_grad_enabled()
        return step(model, forward)

    same_as_stock(blocks(fail), setting, use)


@every_setting
def test_threads_that_are_inside_one_model_at_once(setting):
    barrier = threading.Barrier(2, timeout=60)

    def meet(_, x):
        barrier.wait()
        return x

    def use(model, forward):
        def slope(x):
            return torch.autograd.grad(forward(x).square().sum(), [x, model[0].conv1.weight])

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(slope, [images(side=side).requires_grad_() for side in (6, 8)]))

    same_as_stock(blocks(meet).eval(), setting, use)


def test_misuse_is_named():
    model = blocks()
    with pytest.raises(ValueError, match=r"light.*max"), recomputing(model, "auto"):
        pass
    with pytest.raises(TypeError, match=r"nn\.Module"), recomputing("max"):
        pass
