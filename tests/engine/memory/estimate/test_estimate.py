"""Estimates from shapes, against what the allocator measures in real steps."""

import copy
import gc

import pytest
import torch

from leanseg.engine.memory.estimate.estimator import Estimator, measure_step, noise_batch
from leanseg.engine.memory.estimate.shapes import META
from leanseg.ops.upsample import upsample
from scripts.benchmarks.creep import readings
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator, build_step
from tests.engine.toy import Toy, batch, toy_step

CPU = torch.device("cpu")
SMALL = Setting(backbone="resnet18", stride=16)
PLUS = Setting(model="deeplab_plus", backbone="resnet18", stride=16, classes=60)
LOW = Setting(backbone="resnet18", stride=16, precision="bf16")
NEEDS_BF16 = pytest.mark.skipif(
    not torch.cpu._is_avx512_bf16_supported(), reason="this processor emulates bfloat16"
)


@pytest.mark.parametrize(
    ("setting", "arm"),
    [
        (SMALL, "stock"),
        (SMALL, "inplace"),
        (PLUS, "twin"),
        (PLUS, "max"),
        pytest.param(LOW, "stock", marks=NEEDS_BF16),
        pytest.param(LOW, "light", marks=NEEDS_BF16),
    ],
)
def test_the_estimate_is_within_five_percent(setting, arm):
    size = 3, (208, 240)
    step = build_step(setting, RIVALS[arm], CPU)
    measured = measure_step(step, [noise_batch(*size, setting.classes)])
    estimate = build_estimator(setting, RIVALS[arm], "cpu").step(*size)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert estimate.activation_bytes == pytest.approx(measured.activation_bytes, rel=0.1)


def test_attention_holds_no_matrix_of_weights_in_float32_on_a_cpu():
    estimator = build_estimator(Setting("unet", "dinov2_small", stride=16), RIVALS["stock"], "cpu")
    small, large = (estimator.step(1, (side, side)).activation_bytes for side in (512, 1024))
    assert large == pytest.approx(4 * small, rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_checkpointed_rival_needs_a_third_of_stocks_memory(precision):
    stock, rival = (
        build_estimator(Setting(precision=precision), RIVALS[arm], "cuda").step(4, (512, 512))
        for arm in ("stock", "checkpoint")
    )
    assert rival.activation_bytes < 0.35 * stock.activation_bytes


def test_measuring_a_step_leaves_the_model_as_it_was():
    step = build_step(SMALL, RIVALS["max"], CPU)
    before = copy.deepcopy(step.model.state_dict())
    measure_step(step, [noise_batch(2, (32, 32), SMALL.classes)])
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def test_remembered_layouts_change_no_figure():
    def estimate(layouts):
        step = build_step(PLUS, RIVALS["stock"], META)
        return Estimator(step, "cpu", layouts=layouts).step(2, (97, 129))

    layouts = {}
    assert estimate(Forgetful()) == estimate(layouts) == estimate(layouts)
    assert layouts


def test_accumulation_keeps_the_gradients_through_the_peak():
    batches = [noise_batch(2, (160, 160), SMALL.classes) for _ in range(2)]
    measured = measure_step(build_step(SMALL, RIVALS["inplace"], CPU), batches)
    estimator = Estimator(build_step(SMALL, RIVALS["inplace"], META), "cpu", accumulate=2)
    assert estimator.step(2, (160, 160)) == pytest.approx(tuple(measured), rel=0.05)


def test_memory_is_flat_over_a_thousand_steps():
    step = toy_step(Toy(dropout=0.1))
    first, *later = readings(step, [batch(range(2))], 1000, 500)
    assert [(r.peak, r.live <= first.live) for r in later] == [(first.peak, True)]


@pytest.mark.parametrize("arm", ["inplace", "max"])
def test_a_whole_network_leaves_nothing_for_the_garbage_collector(arm):
    step = build_step(SMALL, RIVALS[arm], CPU)
    gc.disable()
    try:
        first, second = readings(step, [noise_batch(2, (64, 64), SMALL.classes)], 4, 2)
    finally:
        gc.enable()
    assert second.live == first.live


@pytest.mark.parametrize(("target", "dtype"), [("cuda", torch.float32), ("cpu", torch.bfloat16)])
def test_the_estimate_upsamples_the_decoders_input_as_the_device_does(target, dtype, monkeypatch):
    setting, results = Setting("deeplab_plus", "resnet18", stride=16, precision="bf16"), []

    def noting(x, size):
        results.append(upsample(x, size))
        return results[-1]

    monkeypatch.setattr("leanseg.models.heads.deeplab.upsample", noting)
    build_estimator(setting, RIVALS["inplace"], target).step(2, (64, 64))
    assert {result.dtype for result in results} == {dtype}
