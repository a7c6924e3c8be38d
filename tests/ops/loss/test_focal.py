"""The focal loss and hard-pixel mining, on every back end and on stock, against float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from leanseg.engine.memory.measure import PeakMemory
from leanseg.ops import upsample_cross_entropy
from leanseg.ops.loss import functions
from leanseg.ops.loss.backends import torch_backend

TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 6e-4, torch.bfloat16: 4e-3}
BOTH = {"focal": 2.0, "ohem": 0.6}
everywhere = pytest.mark.parametrize(
    ("backend", "stock"),
    [("cpu", False), ("torch", False), ("triton", False), ("torch", True)],
    ids=["cpu", "torch", "triton", "stock"],
    indirect=["backend"],
)


@pytest.fixture
def fused(stock, device, monkeypatch):
    """`upsample_cross_entropy`, from and to the CPU."""
    monkeypatch.setattr(torch_backend, "CHUNK", 60)  # several bands, even here
    monkeypatch.setattr(functions, "needs_stock_operators", lambda: stock)

    def run(logits, target, weight=None, **options):
        weight = None if weight is None else weight.to(device)
        logits, target = logits.to(device), target.to(device)
        return upsample_cross_entropy(logits, target, 255, weight, **options).cpu()

    return run


def by_the_book(
    logits, target, weight=None, label_smoothing=0.0, reduction="mean", focal=0.0, ohem=0.0
):
    classes, labelled = logits.shape[1], target != 255
    weight = torch.ones(classes).double() if weight is None else weight.double()
    full = F.interpolate(logits.double(), target.shape[1:], mode="bilinear")
    log_p = full.log_softmax(1).movedim(1, -1)[labelled]  # pixels × classes
    own = F.one_hot(target[labelled].long(), classes).double()
    losses = -(log_p * weight * ((1 - label_smoothing) * own + label_smoothing / classes)).sum(1)
    losses = losses * (log_p.exp() * (1 - own)).sum(1) ** focal
    hard = (log_p.exp() * own).sum(1) < (ohem or 2)
    total, weights = losses[hard].sum(), own @ weight
    mean = total / weights[hard].sum()
    return {"sum": total, "mean": mean, "scaled_sum": mean * weights.sum()}[reduction]


def example(shape=(2, 5, 2, 3), size=(3, 5), dtype=torch.float32):
    """Half of the labels are the likeliest class, so that there are easy pixels and hard ones."""
    logits = (3 * torch.randn(shape)).to(dtype)
    best = F.interpolate(logits.float(), size, mode="bilinear").argmax(1)
    target = best.where(torch.rand(best.shape) < 0.5, torch.randint_like(best, shape[1]))
    return logits, target.masked_fill(torch.rand(best.shape) < 0.2, 255)


def pixels(rows, labels):
    """One row of logits for each pixel, with no upsampling."""
    return torch.tensor(rows).T[None, :, None].contiguous(), torch.tensor([[labels]])


def with_gradient(function, logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def assert_by_the_book(function, logits, target, **options):
    loss, gradient = with_gradient(function, logits, target, **options)
    wanted, wanted_gradient = with_gradient(by_the_book, logits.double(), target, **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert float(loss) == pytest.approx(float(wanted), rel=TOLERANCE[loss.dtype], abs=0)
    assert (gradient - wanted_gradient).norm() < TOLERANCE[logits.dtype] * wanted_gradient.norm()


@everywhere
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes_with_weights_smoothing_and_ignored_pixels(fused, dtype):
    logits, target = example(dtype=dtype)
    logits = logits.contiguous(memory_format=torch.channels_last)
    options = {"weight": torch.rand(5), "label_smoothing": 0.2, "focal": 1.3, "ohem": 0.6}
    assert_by_the_book(fused, logits, target.byte(), **options)


@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"focal": 0.5},
        {"focal": 10, "ohem": 1, "reduction": "scaled_sum"},
        {"ohem": 0.3},
        {"ohem": 0.7, "reduction": "sum", "label_smoothing": 1.0},
        {"focal": 2, "ohem": 0.5, "reduction": "scaled_sum"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_option_and_reduction(fused, options):
    logits, target = example(dtype=torch.float64)
    options = options | {"weight": torch.rand(5)}
    assert_by_the_book(fused, logits, target, **options)
    with torch.no_grad():
        wanted = by_the_book(logits, target, **options)
        torch.testing.assert_close(fused(logits, target, **options), wanted)


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 2, 9, 37), (70, 150)), ((1, 19, 40, 35), (13, 17)), ((1, 150, 3, 1), (25, 9))],
)
def test_larger_sizes_up_and_down(name, shape, size, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", name)
    logits, target = example(shape, size, torch.float64)
    assert_by_the_book(upsample_cross_entropy, logits, target, label_smoothing=0.1, **BOTH)


@everywhere
def test_numbers_worked_out_by_hand(fused):
    logits, target = pixels([[0, math.log(3)]] * 3, [0, 1, 255])  # p is ¼, then ¾
    hard, easy = math.log(4), math.log(4 / 3)
    assert fused(logits, target, focal=2) == pytest.approx((9 / 16 * hard + easy / 16) / 2)
    assert fused(logits, target, ohem=0.5) == pytest.approx(hard)
    assert fused(logits, target, ohem=0.5, reduction="scaled_sum") == pytest.approx(2 * hard)
    assert fused(logits * 0, target, ohem=0.5) == 0  # at the threshold is not below it


@everywhere
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_extreme_logits(fused, smoothing):
    """1 − p runs from e⁻³⁰⁰, which float32 cannot hold but whose 0.01th power is 0.05, up to 1."""
    rows = [[300.0, 0, -5], [90, 0, 0], [20, 0, 1], [0, 1, 2], [-300, 0, 50], [0, -700, 1]]
    logits, target = pixels(rows, [0] * len(rows))
    for focal in (0.01, 0.5, 2):
        assert_by_the_book(fused, logits + 1000, target, focal=focal, label_smoothing=smoothing)


@everywhere
@pytest.mark.parametrize("mask", [-1e4, -1e30])
def test_a_certain_pixel_has_no_gradient_and_a_hopeless_one_that_of_cross_entropy(fused, mask):
    logits, target = pixels([[0, mask], [mask, 0]], [0, 0])
    loss, gradient = with_gradient(fused, logits, target, focal=0.5, reduction="sum")
    assert loss == pytest.approx(-mask)
    assert gradient.flatten().tolist() == [0, -1, 0, 1]


def test_confident_pixels_keep_their_relative_accuracy(device):
    logits, target = pixels([[18.0, 0, 1], [17, 1, -1]], [0, 0])  # p rounds to 1 in float32
    wanted = with_gradient(by_the_book, logits.double(), target, focal=0.5)
    found = with_gradient(upsample_cross_entropy, logits.to(device), target.to(device), focal=0.5)
    torch.testing.assert_close([x.cpu().double() for x in found], wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_small_factors_leave_no_subnormal_gradient(name, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", name)
    logits, target = pixels([[margin / 2, 0.0, -20] for margin in range(240)], [0] * 240)
    for focal in (0.5, 2, 10):
        _, gradient = with_gradient(upsample_cross_entropy, logits, target, focal=focal)
        assert gradient[gradient != 0].abs().min() >= torch.finfo(torch.float32).tiny


@everywhere
def test_nothing_hard_gives_zero(fused):
    logits, target = pixels([[3.0, 0], [0, 3]], [0, 1])
    for reduction in ("mean", "scaled_sum"):
        for x, t in ((logits, target), (logits, target * 0 + 255), (logits[:, :1], target * 0)):
            loss, gradient = with_gradient(fused, x, t, reduction=reduction, **BOTH)
            assert loss == 0
            assert not gradient.any()
    assert fused(logits[:0], target[:0], **BOTH) == fused(logits, target[:, :0], **BOTH) == 0


@everywhere
def test_mining_hides_no_logit_of_nan_or_plus_infinity(fused):
    for value in (torch.nan, torch.inf):
        for row in ([value, 0, 0], [9, 0, value]):
            assert fused(*pixels([row], [0]), ohem=0.5).isnan()
            assert fused(*pixels([row], [255]), ohem=0.5) == 0


def test_a_label_out_of_range_is_named(device):
    if device.type == "cuda":
        pytest.skip("a device assertion ends the CUDA context")
    with pytest.raises(ValueError, match=r"from 0 to 1.*holds 7$"):
        upsample_cross_entropy(*pixels([[0.0, 1], [1, 0]], [0, 7]), **BOTH)


def test_switched_off_they_run_the_plain_kernel(monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "torch")
    monkeypatch.delattr(torch_backend, "_focal")
    run = partial(with_gradient, upsample_cross_entropy, *example())
    for ohem in (0, 1):
        off = run(focal=0, ohem=ohem, reduction="scaled_sum")
        assert all(map(torch.equal, off, run(reduction="sum")))


def test_torch_func_has_both_derivatives():
    logits, target = example(dtype=torch.float64)
    options = {"target": target, "label_smoothing": 0.1, "focal": 0.5, "ohem": 0.6}
    found = torch.func.hessian(partial(upsample_cross_entropy, **options))(logits)
    wanted = torch.autograd.functional.hessian(partial(by_the_book, **options), logits)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_whole_and_follows_new_values(compiler):
    def loss(logits, target, **options):
        return upsample_cross_entropy(logits.clone(), target, reduction="mean", **options)

    compiled = torch.compile(loss, backend=compiler, fullgraph=True, dynamic=True)
    assert_by_the_book(compiled, *example(), **BOTH)
    assert_by_the_book(compiled, *example(size=(9, 4)), focal=0.5, ohem=0.3)


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize("classes", [2, 19])
def test_memory_is_that_of_the_plain_loss(name, classes, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", name)
    monkeypatch.setattr(torch_backend, "CHUNK", 1 << 17)
    logits, target = example((2, classes, 40, 40), (320, 320))

    def peak(**options):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x, lambda x: x
        )
        with PeakMemory("cpu") as memory, hooks:
            with_gradient(upsample_cross_entropy, logits, target, **options)
        assert saved == [logits.nbytes]
        return memory.added_bytes

    assert peak(reduction="scaled_sum", **BOTH) <= 1.02 * peak()


def test_cpu_results_do_not_depend_on_threads(monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "cpu")
    logits, target = example((2, 19, 23, 20), (180, 160))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(with_gradient(upsample_cross_entropy, logits, target, **BOTH))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", ["focal", "ohem"])
@pytest.mark.parametrize("value", [-0.1, 1000, math.inf, math.nan])
def test_wrong_values_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* from 0 to .*, not {value}"):
        upsample_cross_entropy(*example(), **{name: value})
