"""The independent answer for the layer: float64 BatchNorm, an add and an activation."""

import gc
import weakref

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leanseg.ops import InPlaceABN

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCE)
RELU, LEAKY, ELU, IDENTITY = ("relu", 0.0), ("leaky_relu", 0.01), ("elu", 1.0), ("identity", 0.0)
ACTIVATIONS = [RELU, LEAKY, ELU, IDENTITY]


def error(value, expected):
    """By relative norm."""
    value, expected = value.detach().double().cpu(), expected.detach().double().cpu()
    gap = (value - expected).norm()
    return 0.0 if gap == 0 else float(gap / expected.norm())


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def make_layer(channels, activation=RELU, device="cpu", dtype=None, kind=InPlaceABN, **kw):
    """With γ of both signs, and running statistics that are not the defaults. In place."""
    kw.setdefault("inplace", True)
    layer = kind(channels, activation=activation[0], activation_param=activation[1], **kw)
    with torch.no_grad():
        if layer.affine:
            layer.weight.uniform_(0.5, 1.5)[1::3] *= -1
            layer.bias.normal_(0, 0.5)
        if layer.track_running_stats:
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 2)
    return layer.to(device, torch.float64 if dtype == torch.float64 else torch.float32)


class Reference(torch.nn.Module):
    """A float64 copy of a layer's present state, on the CPU."""

    def __init__(self, layer):
        super().__init__()
        settings = layer.eps, layer.momentum, layer.affine, layer.track_running_stats
        self.bn = torch.nn.BatchNorm1d(layer.num_features, *settings).double()
        self.bn.load_state_dict(layer.state_dict())
        self.train(layer.training)
        param = layer.activation_param
        self.act = {
            "relu": F.relu,
            "leaky_relu": lambda z: F.leaky_relu(z, param),
            "elu": lambda z: F.elu(z, param),
            "identity": lambda z: z,
        }[layer.activation]

    def forward(self, x, residual=None):
        z = self.bn(x.reshape(*x.shape[:2], -1).contiguous()).reshape(x.shape)
        return self.act(z if residual is None else z + residual)


def run(layer, x, residual, dy, prepare=torch.clone):
    """The output, every gradient, and the buffers afterwards."""
    inputs = {"dx": x.detach().requires_grad_()}
    if residual is not None:
        inputs["dr"] = residual.detach().requires_grad_()
    y = layer(prepare(inputs["dx"]), inputs.get("dr"))
    inputs |= {name.split(".")[-1]: value for name, value in layer.named_parameters()}
    gradients = torch.autograd.grad(y, list(inputs.values()), dy)
    buffers = {name.split(".")[-1]: value for name, value in layer.named_buffers()}
    return {"y": y, **dict(zip(inputs, gradients, strict=True)), **buffers}


def expected_from(layer, x, residual, dy):
    wide = [None if t is None else t.detach().double().cpu() for t in (x, residual, dy)]
    return run(Reference(layer), *wide)


def assert_matches(layer, x, residual=None, dy=None, tolerance=None, call=None, **options):
    """Holds the layer, or `call` which wraps it, to the reference. Returns its results."""
    dy = torch.randn_like(x) if dy is None else dy
    expected = expected_from(layer, x, residual, dy)
    results = run(layer if call is None else call, x, residual, dy, **options)
    assert results.keys() == expected.keys()
    for name, value in results.items():
        wanted = expected[name]
        if name in ("dx", "dr") and x.dtype == torch.float16:
            # No float16 result is nearer than half a subnormal step.
            wanted = torch.where(
                (value.cpu() - wanted).abs() <= 2**-24, value.cpu().double(), wanted
            )
        assert error(value, wanted) <= (tolerance or TOLERANCE[x.dtype]), name
    return results


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if not any(storage is other for other in given):
                    self.storages.add(storage)
        return result


def bytes_left_by(forward):
    """The bytes that `forward()` allocated and that its result keeps alive."""
    with _Allocations() as allocations:
        result = forward()
    gc.collect()
    total = sum(storage.nbytes() for storage in allocations.storages)
    del result
    return total
