"""The layer among autograd's features: right, or an error, but never silently wrong."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from leanseg.ops import ABN, InPlaceABN
from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.passes import repeat_pass
from tests.ops.reference import (
    ACTIVATIONS,
    DTYPES,
    LEAKY,
    RELU,
    Reference,
    assert_matches,
    bytes_left_by,
    error,
    make_layer,
)


def plain(function, x):
    return function(x)


def under_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        return function(x)


def offloaded(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous().clone(), lambda t: t):
        return function(x)


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


each_context = pytest.mark.parametrize(
    "context", [plain, under_hooks, offloaded, checkpointed, reentrant]
)


each_way = pytest.mark.parametrize("activation", [RELU, LEAKY], ids=["keeps_input", "inverts"])


def gradient_error(device, use, context=plain, activation=RELU):
    """Of `use(layer, h)`, against the reference."""
    layer = make_layer(4, activation, device, torch.float64)
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64).to(memory_format=torch.channels_last)
    dy = torch.randn_like(x)
    gradients = []
    for module, where, how in [(Reference(layer), "cpu", plain), (layer, device, context)]:
        leaf = x.to(where, copy=True).requires_grad_()
        how(lambda h, module=module: use(module, h), leaf * 2).backward(dy.to(where))
        gradients.append(torch.cat([t.grad.flatten() for t in (leaf, *module.parameters())]))
    return error(gradients[1], gradients[0])


def saved_as_input(layer, h):
    h = h + 1
    return h.sin() + layer(h)


def saved_as_output(layer, h):
    h = h.tanh()
    return layer(h)


def shared_with_a_view(layer, h):
    h = h + 1
    view = h[:]
    return layer(h) + view


def own_residual(layer, h):
    h = h + 1
    return layer(h, h)


def residual_view(layer, h):
    h = h + 1
    return layer(h, h.transpose(2, 3))


@pytest.mark.thinned(1)
@each_way
@each_context
@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda layer, h: layer(h), id="first_in_segment"),
        pytest.param(lambda layer, h: layer(layer(h + 1)), id="twice_in_a_row"),
        pytest.param(lambda layer, h: layer(h + 1) * layer(h * h), id="two_forwards"),
        saved_as_input,
        saved_as_output,
        shared_with_a_view,
        own_residual,
        residual_view,
    ],
)
def test_shared_inputs_give_right_gradients(device, use, context, activation):
    assert gradient_error(device, use, context, activation) < 1e-9


def change_output(layer, h):
    y = layer(h + 1)
    return y.mul_(3) if isinstance(layer, InPlaceABN) else y * 3


def change_residual(layer, h):
    residual = h * 3
    y = layer(h + 1, residual)
    return y + residual.add_(1)


@each_context
@pytest.mark.parametrize("use", [change_output, change_residual])
def test_what_backward_does_not_read_may_change(device, use, context):
    assert gradient_error(device, use, context) < 1e-9


@each_context
def test_changing_the_output_of_an_inverting_call_is_an_error(device, context):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_error(device, change_output, context, LEAKY)


def test_changing_the_output_after_a_residual_is_an_error(device):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        make_layer(4, device=device)(x * 2, x).mul_(3).sum().backward()


def test_a_checkpoint_whose_second_run_takes_the_other_way_is_an_error(device):
    layer, x = make_layer(4, LEAKY, device), torch.randn(3, 4, 5, device=device, requires_grad=True)
    y = checkpointed(layer, x)
    nn.init.zeros_(layer.weight)
    with pytest.raises(CheckpointError):
        y.sum().backward()


def test_by_default_other_code_may_use_the_input(device):
    x, gradients = torch.randn(3, 4, 5, device=device, requires_grad=True), []
    for kind in (InPlaceABN, ABN):
        layer, h = kind(4).to(device), x * 2
        gradients += torch.autograd.grad(((layer(h) + h) * x.detach()).square().sum(), x)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_overwrites_only_what_it_owns(device):
    layer, leaf = make_layer(4, device=device), torch.randn(3, 4, 5, device=device).requires_grad_()
    h = leaf * 2
    assert layer(h).data_ptr() == h.data_ptr()
    watched = leaf * 2
    watched.retain_grad()
    polite = make_layer(4, device=device, inplace=False)
    for module, x in [(layer, leaf), (layer, watched), (polite, leaf * 2)]:
        before = x.detach().clone()
        module(x).sum().backward()
        assert torch.equal(x, before)


def test_checkpointing_frees_the_output(device):
    layer = make_layer(16, device=device)
    x = torch.randn(2, 16, 12, 12, device=device, requires_grad=True)
    segment = lambda: checkpointed(lambda h: layer(h * 2, h * 3).sum(), x)  # noqa: E731
    assert bytes_left_by(segment) < x.nbytes / 2


def test_a_reentrant_checkpoint_keeps_an_input_that_needs_no_gradient(device):
    layer, x = make_layer(4, device=device), torch.randn(3, 4, 5, device=device)
    reference, gain = Reference(layer), torch.ones_like(x, requires_grad=True)
    reference(x.double().cpu()).square().sum().backward()
    y = checkpoint(lambda gain, h: layer(h) * gain, gain, x.clone(), use_reentrant=True)
    y.square().sum().backward()
    assert error(layer.weight.grad, reference.bn.weight.grad) < 1e-5


def test_a_zero_gradient_that_has_no_memory(device):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    make_layer(4, device=device)(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


@each_way
def test_retain_graph(device, activation):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    loss = make_layer(4, activation, device)(x * 2).square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and first.norm() > 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(device, clone):
    layer, x = make_layer(4, device=device), torch.randn(3, 4, 5, device=device)
    assert_matches(layer, x)
    twin = clone(layer)
    torch.testing.assert_close(twin.state_dict(), layer.state_dict())
    assert_matches(twin, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_inference(device, mode):
    layer = make_layer(4, device=device).eval().requires_grad_(False)
    with torch.inference_mode():
        x = torch.randn(3, 4, 5, device=device)
    expected = Reference(layer)(x.double().cpu())
    with mode():
        assert error(layer(x), expected) < 1e-6


def test_only_the_residual_needs_a_gradient(device):
    layer = make_layer(4, device=device).requires_grad_(False)
    residual = torch.randn(3, 4, 5, device=device, requires_grad=True)
    y = layer(torch.randn_like(residual), residual)
    y.sum().backward()
    assert torch.equal(residual.grad, (y > 0).float())


def test_an_inverting_call_has_no_double_backward(device):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(make_layer(4, LEAKY, device)(x).sum(), x, create_graph=True)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda pair: pair[0])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("inplace", [True, False])
def test_a_gradient_penalty(device, activation, with_residual, training, inplace):
    layer = make_layer(4, activation, device, torch.float64, inplace=inplace).train(training)
    nn.init.zeros_(layer.weight[:1])  # so that it keeps its input
    x, gradients = torch.randn(3, 4, 5, dtype=torch.float64), []
    for module, where in [(Reference(layer), "cpu"), (layer, device)]:
        inputs = [x.to(where, copy=True).requires_grad_(), *module.parameters()]
        y = module(inputs[0] * 2, inputs[0].sin() if with_residual else None)
        for loss in (y.sin().sum(), (y * x.to(where)).sum()):  # with a constant dy too
            first = torch.autograd.grad(loss, inputs, create_graph=True)
            penalty = sum(gradient.square().sum() for gradient in first)
            second = torch.autograd.grad(penalty, inputs, retain_graph=True, materialize_grads=True)
            gradients.append(torch.cat([gradient.flatten() for gradient in first + second]))
    assert error(torch.cat(gradients[2:]), torch.cat(gradients[:2])) < 1e-9


def test_torch_sync_conversion_leaves_the_layer_alone():
    layer = InPlaceABN(4)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(layer))[0] is layer


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_repeat_gives_the_same_bits(device, dtype, with_residual):
    x, residual = torch.randn(2, 3, 4, 5, 5).to(device, dtype).unbind()
    residual = residual if with_residual else None
    y = make_layer(4, device=device, dtype=dtype)(x, residual)
    saved_x, table, _ = y.grad_fn.saved_tensors
    again = repeat_pass(table, resolve_activation(*RELU, dtype), saved_x, residual)
    assert torch.equal(again, y) and again.data_ptr() not in (x.data_ptr(), y.data_ptr())


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 4, 1, 1), "batch of 2 or more"),
        (torch.ones(2, 5, 3), r"shape \(N, 4, ...\)"),
        (torch.ones(4), r"shape \(N, 4, ...\)"),
        (torch.ones(2, 4, dtype=torch.uint8), "got torch.uint8"),
    ],
)
def test_bad_input_names_its_cause(kind, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind(4)(x)


def test_bad_settings_name_their_cause():
    with pytest.raises(ValueError, match="choose one of relu"):
        InPlaceABN(4, activation="silu")
    with pytest.raises(ValueError, match="impossible to invert"):
        InPlaceABN(4, activation_param=-0.1)
    with pytest.raises(RuntimeError, match="on meta"):
        InPlaceABN(4).to("meta")(torch.ones(2, 4))
    layer = InPlaceABN(4)
    layer.weight = nn.Parameter(torch.ones(3))  # half-finished pruning
    with pytest.raises(RuntimeError, match="holds 3 values"):
        layer(torch.ones(2, 4))
