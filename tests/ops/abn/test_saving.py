"""What the layer saves for backward, and when backward writes its gradients over that."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.ops.reference import (
    ELU,
    IDENTITY,
    LEAKY,
    RELU,
    bytes_left_by,
    error,
    expected_from,
    make_layer,
)

SHAPE = 3, 4, 5, 5


def saved_by(call, x, residual=None):
    """The names of the full-size tensors that `call` saves, told apart by their values."""
    saved = []
    with saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
        y = call(x, residual)
    known = {"x": x, "y": y, "residual": residual}
    return [
        next(name for name, value in known.items() if torch.equal(tensor, value))
        for tensor in saved
        if tensor.shape == x.shape
    ]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("activation", "alone", "with_residual"),
    [
        (RELU, ["x"], ["x", "y"]),
        (LEAKY, ["y"], ["x", "y"]),
        (ELU, ["y"], ["x", "y"]),
        (IDENTITY, ["y"], ["x"]),
    ],
)
def test_what_is_saved(device, training, activation, alone, with_residual):
    torch.manual_seed(0)
    layer = make_layer(4, activation, device).train(training)
    x, residual = torch.randn(2, *SHAPE, device=device)
    assert saved_by(layer, x) == alone
    assert saved_by(layer, x, residual) == with_residual


@pytest.mark.parametrize(
    ("activation", "dtype", "gamma", "beta"),
    [
        (LEAKY, torch.float32, 0, 0),
        (LEAKY, torch.bfloat16, 0.1, 1),
        (LEAKY, torch.float16, 1e-5, 0),  # the negative outputs underflow
        (("leaky_relu", 1e-7), torch.float16, 1, 0),
        (("leaky_relu", 1e-40), torch.float32, 1, 0),
        (ELU, torch.float32, 1, -20),
    ],
)
def test_one_channel_at_risk_keeps_the_input(device, activation, dtype, gamma, beta):
    layer = make_layer(4, activation, device)
    nn.init.constant_(layer.weight[2], gamma)
    nn.init.constant_(layer.bias[2], beta)
    assert saved_by(layer, torch.randn(SHAPE).to(device, dtype)) == ["x"]


def test_without_inplace_only_a_cpu_inverts(device):
    layer, x = make_layer(4, LEAKY, device, inplace=False), torch.randn(SHAPE, device=device)
    assert saved_by(layer, x) == ["y" if device.type == "cpu" else "x"]


@pytest.mark.parametrize(("activation", "tensors"), [(LEAKY, 1), (RELU, 2)])
def test_overwriting_copies_the_input_only_to_keep_it(device, activation, tensors):
    layer = make_layer(64, activation, device)
    x = torch.randn(2, 64, 12, 12, device=device, requires_grad=True)
    assert bytes_left_by(lambda: layer(x * 2)) // x.nbytes == tensors


class Allocations(TorchDispatchMode):
    """Counts the full-size tensors that the layer allocates."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten.empty_like.default and args[0].shape == SHAPE
        return function(*args, **(kwargs or {}))


def allocated_in_backward(layer, hold=None, context=nullcontext, with_residual=True, **options):
    """`hold` takes each of the layer's input and output, and gives what the user keeps of it."""
    x, residual, dy = torch.randn(3, *SHAPE, device=layer.weight.device)
    residual = residual.requires_grad_() if with_residual else None
    expected = None if x.is_meta else expected_from(layer, x, residual, dy)
    with context():
        h = x.requires_grad_().clone()
        y = layer(h, residual)
        loss = (y * dy).sum()
    held = [] if hold is None else [(hold(t), t.detach().clone()) for t in (h, y)]
    del h, y
    gc.collect()  # Triton's interpreter leaves its arguments in reference cycles
    with Allocations() as allocations:
        gradients = torch.autograd.grad(loss, [x, residual] if with_residual else [x], **options)
    for name, gradient in zip(("dx", "dr"), gradients if expected else (), strict=False):
        assert error(gradient, expected[name]) < 1e-4
    for read, values in held:
        assert torch.equal(read().view(SHAPE), values)
    return allocations.count


def copying():
    return saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone)


def aliasing():
    return saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)


@pytest.mark.parametrize("context", [nullcontext, copying, aliasing])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_inputs_gradient_takes_the_place_of_what_was_saved(device, context, inplace):
    layer = make_layer(4, device=device, inplace=inplace)
    assert allocated_in_backward(layer, context=context) == 1  # the residual's gradient


def test_an_inverting_call_writes_over_its_output(device):
    assert allocated_in_backward(make_layer(4, LEAKY, device), with_residual=False) == 0


@pytest.mark.parametrize("context", [nullcontext, copying])
def test_meta_tensors_show_the_same_reuse(context):
    layer = make_layer(4, LEAKY, "meta", inplace=False)
    assert allocated_in_backward(layer, context=context) == 1  # the residual's gradient
    assert allocated_in_backward(layer, context=aliasing, retain_graph=True) == 2


def test_a_checkpoints_tensors_are_reused():
    layer, x = make_layer(4), torch.randn(SHAPE, requires_grad=True)
    y = checkpoint(lambda x: layer(x * 2), x, use_reentrant=False)
    with Allocations() as allocations:
        y.backward(torch.randn(SHAPE))
    assert allocations.count == 1  # the second run's output


@pytest.mark.parametrize("context", [nullcontext, aliasing])
def test_a_retained_graph_keeps_its_tensors(device, context):
    layer = make_layer(4, device=device, inplace=False)
    assert allocated_in_backward(layer, context=context, retain_graph=True) == 2


def as_itself(tensor):
    return lambda: tensor


def as_a_view(tensor):
    view = tensor.detach().flatten()
    return lambda: view


def as_a_storage(tensor):
    storage = tensor.untyped_storage()
    return lambda: torch.empty(0).set_(storage)


def in_numpy(tensor):
    array = tensor.detach().numpy()
    return lambda: torch.from_numpy(array)


def in_a_capsule(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    return lambda: torch.from_dlpack(capsule)


@pytest.mark.parametrize("context", [nullcontext, aliasing])
@pytest.mark.parametrize("hold", [as_itself, as_a_view, as_a_storage, in_numpy, in_a_capsule])
def test_what_the_user_holds_stays_as_it_is(hold, context):
    assert allocated_in_backward(make_layer(4, inplace=False), hold, context) == 2


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda t: t.detach().clone().share_memory_(), lambda t: t),
        (lambda t: t.detach().numpy().copy(), torch.from_numpy),
    ],
    ids=["shared", "numpy"],
)
def test_memory_that_others_can_reach_is_left_alone(pack, unpack):
    hooks = lambda: saved_tensors_hooks(pack, unpack)  # noqa: E731
    assert allocated_in_backward(make_layer(4, inplace=False), context=hooks) == 2


def test_an_input_that_another_operator_saved_is_left_alone(device):
    layer, x = make_layer(4, device=device), torch.randn(SHAPE, device=device, requires_grad=True)
    (found,) = torch.autograd.grad(layer(x.exp()).square().sum(), x)
    h = x.detach().exp().requires_grad_()
    (inner,) = torch.autograd.grad(layer(h).square().sum(), h)
    assert error(found, inner * h) < 1e-6
