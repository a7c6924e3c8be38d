"""Kept channels on the Triton back end, whose buffer is sized without waiting for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.backends import triton_backend
from leanseg.ops.abn.backends.interface import Table
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import KeptBudget
from leanseg.ops.runtime.triton_launch import INTERPRETED
from tests.ops.reference import assert_matches, channels_last, error, expected_from, make_layer, run

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = pytest.mark.filterwarnings("error:in-place ABN")


@pytest.fixture(autouse=True)
def triton_chosen(monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "triton")


def sample(dtype=torch.float32):
    return channels_last(torch.randn(2, 16, 5, 5).to(DEVICE, dtype))


def set_gamma(layer, channels, value):
    with torch.no_grad():
        layer.weight[:channels] = value
        layer.bias.fill_(0.5)


def settle():
    """Lets the host see the last call's report, as a training step's logging does."""
    if not INTERPRETED:
        torch.cuda.synchronize()


def test_urgent_channels_get_slots_first(monkeypatch):
    if INTERPRETED:  # several programs must agree
        from tests.ops.triton_interpreter import use_gpu_tiles

        use_gpu_tiles(monkeypatch)
    geometry, budget = Geometry(40, 640, 1), KeptBudget()
    activation = resolve_activation("relu", 0.0, torch.bfloat16, True)
    x = torch.randn(geometry).to(DEVICE, torch.bfloat16)
    table = torch.zeros(Table.ROWS, 640, device=DEVICE)
    triton_backend.apply(x, None, x.clone(), table, geometry, activation, budget)
    assert budget.capacity == 6  # spares only
    urgent, mild = [130, 131, 400, 639], [3, 129, 600]
    table[Table.RISK, urgent], table[Table.RISK, mild] = 1.5, 1.0
    kept = triton_backend.apply(x, None, x.clone(), table, geometry, activation, budget)
    assert kept.slots[urgent + mild].tolist() == [0, 1, 2, 3, 4, 5, -1]
    assert (kept.slots >= 0).sum() == 6
    assert torch.equal(kept.values, x[:, urgent + mild[:2]])


@pytest.mark.parametrize("training", [True, False])
def test_an_overflow_gives_nan_then_a_warning_and_room(training):
    layer, x, residual, dy = (
        make_layer(16, device=DEVICE).train(training),
        *(sample() for _ in range(3)),
    )
    assert_matches(layer, x, residual, dy)
    room = layer.budget.capacity
    set_gamma(layer, 8, 0.0)
    expected, results = expected_from(layer, x, residual, dy), run(layer, x, residual, dy)
    assert error(results["y"], expected["y"]) < 1e-6
    lost = (torch.arange(16) >= room) & (torch.arange(16) < 8)
    for name in ("dx", "dr", "weight", "bias"):
        value, wanted = (
            t[name].cpu().transpose(0, int(name[0] == "d")) for t in (results, expected)
        )
        assert value[lost].isnan().all() and lost.any()
        assert error(value[~lost], wanted[~lost]) < 1e-3
    with pytest.warns(RuntimeWarning, match="8 of a layer's 16 channels") as caught:
        assert_matches(layer, x, residual, dy)
        assert_matches(layer, x, residual, dy)
    assert len(caught) == 1


@pytest.mark.parametrize("factor", [0.8, 0.4])
def test_room_grows_ahead_of_a_drifting_gamma(factor):
    layer, x = make_layer(16, device=DEVICE), sample(torch.bfloat16)
    gamma = 0.1 / factor**3  # it is kept from 0.0625 down, and urgent from 0.042
    while gamma > 0.02:
        set_gamma(layer, 8, gamma)
        assert_matches(layer, x)
        gamma *= factor
    assert 8 <= layer.budget.capacity < 16


def test_room_shrinks_after_a_zero_gamma_start():
    layer, x = make_layer(16, device=DEVICE), sample()
    set_gamma(layer, 16, 0.0)
    assert_matches(layer, x)
    assert layer.budget.capacity == 16
    set_gamma(layer, 16, 1.0)
    for _ in range(14):
        run(layer, x, None, x)
        settle()
    assert layer.budget.capacity <= 2


def test_a_beta_that_starts_at_zero_takes_no_room():
    layer, x = make_layer(16, device=DEVICE), sample(torch.bfloat16)
    for beta in (0.0, 1e-3, 2e-3):
        torch.nn.init.constant_(layer.bias, beta)
        assert_matches(layer, x)
    assert layer.budget.capacity == 1


@pytest.mark.thinned(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", [("relu", 0.0), ("leaky_relu", 0.01), ("elu", 1.0)])
@pytest.mark.parametrize(("level", "noise"), [(0, 0), (0.3, 0), (0, 1e-6)])
def test_a_batch_that_loses_its_variance_has_stocks_gradients(dtype, activation, level, noise):
    layer, x, dy = (
        make_layer(16, device=DEVICE, activation=activation),
        sample(dtype),
        sample(dtype),
    )
    set_gamma(layer, 16, 1.0)
    assert_matches(layer, x)
    blank = (level + noise * x.float()).to(dtype)
    expected, results = expected_from(layer, blank, None, dy), run(layer, blank, None, dy)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    assert max(error(results[name], expected[name]) for name in ("dx", "bias")) < tolerance
    # dγ is next to 0, so its error is held against that of a batch with variance.
    wrong = (results["weight"].cpu() - expected["weight"]).abs().max()
    assert wrong <= (tolerance * expected["bias"].abs().max() if noise else 1e-9)


def test_a_blank_batch_keeps_the_channels_whose_elu_has_saturated():
    layer, x = make_layer(16, ("elu", 1.0), DEVICE), sample(torch.bfloat16)
    torch.nn.init.constant_(layer.bias, -7.0)
    assert_matches(layer, x)
    blank = torch.ones_like(x)
    expected, results = expected_from(layer, blank, None, x), run(layer, blank, None, x)
    assert max(error(results[name], expected[name]) for name in ("dx", "bias")) < 1e-2


def test_blank_batches_neither_take_room_nor_give_it_up():
    layer, x = make_layer(16, device=DEVICE), sample()
    set_gamma(layer, 16, 1.0)
    set_gamma(layer, 8, 0.0)
    assert_matches(layer, x)
    room = layer.budget.capacity
    for _ in range(6):
        assert run(layer, torch.ones_like(x), None, x)["dx"].isfinite().all()
        settle()
    assert_matches(layer, x)
    assert layer.budget.capacity == room < 16


def test_few_values_a_channel_always_have_room():
    layer, x = make_layer(16, device=DEVICE), torch.randn(3, 16, 1, 1, device=DEVICE)
    assert_matches(layer, x)
    set_gamma(layer, 8, 0.0)
    assert_matches(layer, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_see_steady_shapes_and_still_grow(reentrant):
    layer, x = make_layer(16, device=DEVICE, inplace=False), sample().requires_grad_()
    for gamma in (1.0, 0.004, 0.004, 0.0):  # 0.004 is near risk
        set_gamma(layer, 8, gamma)
        outputs = []
        for _ in range(2):  # a shared layer: a report arrives between its two calls
            outputs.append(checkpoint(layer, x, use_reentrant=reentrant))
            settle()
        (outputs[0] * outputs[1]).sum().backward()
        settle()
    assert layer.budget.capacity >= 8
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()


def test_only_the_first_call_waits_for_the_device():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    layer, x = make_layer(16, device=DEVICE), sample()
    with Reads() as reads:
        run(layer, x, None, x)
        assert reads.count == 1
        if not INTERPRETED:
            torch.cuda.set_sync_debug_mode("error")
        try:
            run(layer, x, None, x)
            run(layer, x[..., :4], None, x[..., :4])
        finally:
            if not INTERPRETED:
                torch.cuda.set_sync_debug_mode("default")
    assert reads.count == 1
