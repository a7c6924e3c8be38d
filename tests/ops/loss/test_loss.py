"""Every back end of the fused loss against float64 `interpolate` and `cross_entropy`."""

import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torchvision.tv_tensors import Mask

from leanseg.engine.memory.measure import PeakMemory
from leanseg.ops import upsample_argmax, upsample_cross_entropy, upsample_dice
from leanseg.ops.loss.backends import torch_backend as loss_torch
from scripts.benchmarks import loss as benchmark_loss

# Of the gradient, by relative norm: little more than one rounding to the dtype.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 6e-4, torch.bfloat16: 4e-3}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
LOSSES = (upsample_cross_entropy, upsample_dice)


@pytest.fixture
def device(device, monkeypatch):
    """Under each back end in turn, by its name."""
    monkeypatch.setattr(loss_torch, "CHUNK", 700)  # several bands, even here
    return device.type


def interpreted(device):
    return os.environ["LEANSEG_BACKEND"] == "triton" and device == "cpu"


def example(device, shape=(2, 5, 2, 3), size=(3, 7), dtype=torch.float32, ignore=255):
    logits = (3 * torch.randn(shape, dtype=torch.float64)).to(device, dtype)
    target = torch.randint(shape[1], (shape[0], *size))
    target[torch.rand(target.shape) < 0.2] = ignore
    target[0, 0, 0] = (ignore == 0) % shape[1]  # so that the reference is never 0 / 0
    return logits, target.to(device)


def upsampled(logits, size):
    return F.interpolate(logits.double(), tuple(size), mode="bilinear", align_corners=False)


def stock_cross_entropy(logits, target, ignore_index=255, weight=None, **options):
    weight = None if weight is None else weight.double()
    full = upsampled(logits, target.shape[1:])
    return F.cross_entropy(full, target.long(), weight, ignore_index=ignore_index, **options)


def stock_dice(logits, target, ignore_index=255):
    counted = target.long() != ignore_index
    p = upsampled(logits, target.shape[1:]).softmax(1).movedim(1, -1)[counted]
    t = F.one_hot(target[counted].long(), logits.shape[1])
    return (1 - 2 * (p * t).sum(0) / (p + t).sum(0))[t.sum(0) > 0].mean()


def with_gradient(function, logits, *arguments, scale=1.0, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss * scale, logits)[0]


def assert_as_stock(function, logits, target, **options):
    stock = stock_dice if function is upsample_dice else stock_cross_entropy
    loss, gradient = with_gradient(function, logits, target, scale=64, **options)
    wanted, wanted_gradient = with_gradient(stock, logits.double(), target, scale=64, **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert gradient.dtype == logits.dtype
    close = TOLERANCE[loss.dtype]
    assert float(loss) == pytest.approx(float(wanted), rel=close, abs=close)
    error = (gradient - wanted_gradient).norm()
    assert error <= TOLERANCE[logits.dtype] * wanted_gradient.norm().clamp(min=1)


def assert_argmax(logits, size, dtype=torch.int64):
    labels = upsample_argmax(logits, size, dtype=dtype)
    assert labels.dtype == dtype
    full = upsampled(logits, size)
    assert labels.shape == full[:, 0].shape
    assert (full.amax(1) - full.gather(1, labels[:, None].long())[:, 0]).max() < 1e-5


@pytest.mark.thinned(1)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes_and_layouts(device, dtype, layout):
    logits, target = example(device, size=(3, 5), dtype=dtype)
    logits = logits.contiguous(memory_format=LAYOUTS[layout])
    target = target.byte() if layout == "nhwc" else target
    weight = torch.rand(5, device=device)
    assert_as_stock(upsample_cross_entropy, logits, target, weight=weight, label_smoothing=0.2)
    assert_as_stock(upsample_dice, logits, target)
    assert_argmax(logits, target.shape[1:], target.dtype)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 3, 1, 1), (4, 3)),
        ((1, 1, 2, 2), (3, 3)),
        ((1, 2, 3, 33), (3, 33)),
        ((1, 3, 9, 20), (2, 7)),
        ((1, 3, 7, 2), (3, 9)),
        ((1, 19, 2, 2), (1, 15)),
        ((1, 150, 1, 2), (2, 3)),
    ],
)
def test_any_ratio_up_or_down(device, shape, size):
    logits, target = example(device, shape, size, torch.float64)
    for function in LOSSES:
        assert_as_stock(function, logits, target)
    assert_argmax(logits, size)


def test_random_cases(device):
    draw = random.Random(0)
    few = interpreted(device)
    for _ in range(3 if few else 60):
        classes = draw.choice([2, 3, 7] if few else [2, 3, 19, 40])
        shape = (draw.randint(1, 3), classes, *(draw.randint(2, 5 if few else 36) for _ in "hw"))
        size = [draw.randint(1, 6 if few else 70) for _ in "hw"]
        ignore = draw.choice([255, -100, 0, 1])
        logits, target = example(device, shape, size, draw.choice(list(TOLERANCE)), ignore)
        options = {
            "weight": draw.choice([None, torch.rand(classes, device=device) + 0.1]),
            "label_smoothing": draw.choice([0.0, 0.1, 1.0]),
            "reduction": draw.choice(["mean", "sum"]),
        }
        assert_as_stock(upsample_cross_entropy, logits, target, ignore_index=ignore, **options)
        assert_as_stock(upsample_dice, logits, target, ignore_index=ignore)
        assert_argmax(logits, size)


def test_views_are_read_by_their_strides_and_never_beyond(device):
    logits, target = example(device)
    around = torch.full((4, 7, 6, 11), torch.nan, device=device)
    view = around[1:3, 1:6, 1:5:2, 1:10:3].copy_(logits)
    labels = torch.full((2, 9, 5), 77, device=device)[:, 1:8, 1:4].mT.copy_(target)
    assert_as_stock(upsample_cross_entropy, view, labels)
    assert_as_stock(upsample_cross_entropy, logits[:1].expand_as(logits), target.int())
    assert_as_stock(upsample_cross_entropy, logits.mT, target)


def test_large_logits_do_not_overflow(device):
    logits, target = example(device, size=(2, 3))
    for function in LOSSES:
        assert_as_stock(function, logits * 1000, target)


def test_nan_reaches_the_loss_and_argmax_stays_a_class(device):
    logits, target = example(device, (1, 3, 1, 2), (1, 2))
    for poisoned in (0, 2):
        broken = logits.clone()
        broken[0, poisoned, 0, 0] = torch.nan
        assert all(function(broken, target).isnan() for function in LOSSES)
    assert upsample_argmax(logits * torch.nan, (2, 2)).max() < 3


@pytest.mark.parametrize("function", LOSSES)
def test_nothing_to_count_gives_zero(device, function):
    logits, target = example(device, size=(2, 3))
    for x, t in ((logits, torch.full_like(target, 255)), (logits[:0], target[:0])):
        loss, gradient = with_gradient(function, x, t)
        assert loss == 0
        assert not gradient.any()


def test_only_classes_of_weight_zero_give_zero(device):
    logits, target = example(device, size=(2, 3))
    weight = torch.tensor([0.0, 1, 1, 1, 1], device=device)
    loss, gradient = with_gradient(upsample_cross_entropy, logits, target * 0, weight=weight)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1, -(2**62)])
def test_a_label_out_of_range_is_named(device, label):
    if device == "cuda":
        pytest.skip("a device assertion ends the CUDA context")
    logits, target = example(device, size=(2, 3))
    target[1, 1, 2] = label
    for function in LOSSES:
        with pytest.raises(ValueError, match=f"from 0 to 4.*holds {label}$"):
            function(logits, target)


def test_ignore_index_does_not_wrap_into_a_byte(device):
    if device == "cuda":
        pytest.skip("a device assertion ends the CUDA context")
    logits, target = example(device, size=(2, 3))
    target[1, 1, 2] = 255
    with pytest.raises(ValueError, match="holds 255"):
        upsample_cross_entropy(logits, target.byte(), -1)


def test_argmax_takes_the_first_of_equals(device):
    logits = torch.tensor([0.0, 2, 1, 2], device=device).view(1, 4, 1, 1).repeat(1, 1, 2, 2)
    assert (upsample_argmax(logits, (3, 5)) == 1).all()


def test_autocast_and_no_grad_change_nothing(device):
    logits, target = example(device, size=(2, 3), dtype=torch.bfloat16)
    for function in LOSSES:
        plain = with_gradient(function, logits, target)
        with torch.autocast(device, torch.bfloat16):
            assert all(map(torch.equal, with_gradient(function, logits, target), plain))
        with torch.inference_mode():
            torch.testing.assert_close(function(logits, target), plain[0])


def test_a_scaled_float16_gradient_does_not_underflow():
    logits, target = example("cpu", (1, 3, 300, 300), (300, 300), torch.float16)
    _, gradient = with_gradient(upsample_cross_entropy, logits, target, scale=65536)
    _, wanted = with_gradient(stock_cross_entropy, logits.double(), target, scale=65536)
    assert (gradient - wanted).norm() < 6e-4 * wanted.norm()


def test_backward_twice_and_after_changing_the_loss():
    logits, target = example("cpu")
    _, wanted = with_gradient(upsample_cross_entropy, logits, target)
    loss = upsample_cross_entropy(logits.requires_grad_(), target)
    loss /= 2
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(logits.grad, wanted)


def test_a_second_derivative_raises():
    logits, target = example("cpu")
    loss = upsample_cross_entropy(logits.requires_grad_(), target)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_whole(compiler):
    def both(logits, target, weight):
        loss = upsample_cross_entropy(logits * 2, target, weight=weight, label_smoothing=0.1)
        return loss + upsample_dice(logits, upsample_argmax(-logits, target.shape[1:]))

    compiled = torch.compile(both, backend=compiler, fullgraph=True, dynamic=True)
    for size, layout in zip(((6, 7), (9, 4)), LAYOUTS.values(), strict=True):
        logits, target = example("cpu", size=size)
        arguments = logits.contiguous(memory_format=layout), target, torch.rand(5)
        torch.testing.assert_close(
            with_gradient(compiled, *arguments), with_gradient(both, *arguments)
        )
    with pytest.raises(ValueError, match="from 0 to 4"):
        with_gradient(compiled, arguments[0], target + 1, arguments[2])


def test_tensors_that_are_not_what_their_memory_says():
    logits, target = example("cpu")
    for function in LOSSES:
        assert_as_stock(function, torch._neg_view(logits), target)
        assert_as_stock(function, logits, torch._efficientzerotensor(2, 3, 7, dtype=torch.int64))
        assert function(torch.nn.Parameter(logits), Mask(target)) == function(logits, target)
    assert_argmax(torch._neg_view(logits), (3, 7))


def test_meta_tensors():
    logits, target = (x.to("meta") for x in example("cpu", dtype=torch.bfloat16))
    for function in LOSSES:
        loss, gradient = with_gradient(function, logits, target)
        assert (loss.dtype, gradient.shape) == (torch.float32, logits.shape)
    assert upsample_argmax(logits, (8, 9)).shape == (2, 8, 9)


@pytest.mark.parametrize(("backend", "share"), [("cpu", 0.04), ("torch", 0.25)])
def test_full_size_logits_are_never_held(backend, share, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", backend)
    monkeypatch.setattr(loss_torch, "CHUNK", 1 << 17)
    logits, target = example("cpu", (1, 150, 20, 20), (160, 160))
    with PeakMemory("cpu") as memory:
        for function in LOSSES:
            with_gradient(function, logits, target)
        upsample_argmax(logits, (160, 160))
    assert memory.added_bytes < share * 64 * logits.nbytes


def test_cpu_results_do_not_depend_on_threads(monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "cpu")
    logits, target = example("cpu", (2, 19, 23, 20), (180, 160))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([x for f in LOSSES for x in with_gradient(f, logits, target)])
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    assert_as_stock(upsample_cross_entropy, logits, target)


def test_wrong_arguments_are_refused():
    logits, target = example("cpu")
    loss = partial(upsample_cross_entropy, logits, target)
    for message, call in {
        "logits must be floats": lambda: upsample_dice(logits[0], target),
        "must have shape": lambda: upsample_dice(logits, target[:, None]),
        "integers": lambda: upsample_dice(logits, target.float()),
        "target is on meta": lambda: upsample_dice(logits, target.to("meta")),
        "each of the 5": lambda: loss(weight=torch.ones(4)),
        "no gradient for weight": lambda: loss(weight=torch.ones(5, requires_grad=True)),
        "reduction": lambda: loss(reduction="none"),
        "label_smoothing": lambda: loss(label_smoothing=1.5),
        "size must be": lambda: upsample_argmax(logits, (1, 2, 3)),
        "256": lambda: upsample_argmax(torch.ones(1, 257, 1, 1), (1, 1), dtype=torch.uint8),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("task", benchmark_loss.TASKS)
def test_the_benchmark_compares_equal_things(task):
    logits, target = example("cpu", size=(9, 11))
    torch.testing.assert_close(*(run(logits, target) for run in benchmark_loss.TASKS[task]))
    words = f"--task {task} --cases 1x7x32/8 --repeats 1 --device cpu"
    (row,) = benchmark_loss.main(words.split())
    assert row["stock"]["bytes"] >= 4 * 7 * 32 * 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("size", [(2, 3), (5, 7)])
@pytest.mark.parametrize("masked", [0, 2])
def test_minus_infinity_masks_a_class(device, dtype, size, masked):
    logits, target = example(device, (2, 2, 2, 3), size, dtype)
    others = [c for c in range(3) if c != masked]
    wider = logits.new_full((2, 3, 2, 3), -torch.inf)
    wider[:, others] = logits
    labels = target.where(target == 255, target + (masked == 0))
    focal = partial(upsample_cross_entropy, focal=2.0, ohem=0.9)
    for function in (*LOSSES, focal):
        loss, gradient = with_gradient(function, wider, labels)
        wanted, wanted_gradient = with_gradient(function, logits, target)
        torch.testing.assert_close((loss, gradient[:, others]), (wanted, wanted_gradient))
        assert float(gradient[:, masked].abs().max()) < 1e-12
    assert torch.equal(upsample_argmax(wider, size), upsample_argmax(logits, size) + (masked == 0))


@pytest.mark.parametrize(("masks_label", "smoothing"), [(False, 0), (True, 0), (False, 0.1)])
def test_minus_infinity_at_some_pixels_gives_stocks_loss(device, masks_label, smoothing):
    logits, target = example(device, (2, 4, 3, 5), (3, 5))
    is_label = torch.arange(4, device=device)[:, None, None] == target[:, None]
    masked = (torch.rand(logits.shape, device=device) < 0.5) & ~is_label
    masked &= (target != 255)[:, None]
    masked[0, target[0, 0, 0], 0, 0], masked[0, 3, 0, 0] = masks_label, False
    logits = logits.masked_fill(masked, -torch.inf)
    ours = with_gradient(upsample_cross_entropy, logits, target, label_smoothing=smoothing)
    stock = with_gradient(
        F.cross_entropy, logits, target, ignore_index=255, label_smoothing=smoothing
    )
    assert stock[0].isinf() == (masks_label or smoothing > 0)
    torch.testing.assert_close(ours, stock)
