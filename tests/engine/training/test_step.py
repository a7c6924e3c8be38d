import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

from leanseg.config.schema import OptimConfig
from leanseg.engine.normalise import Normalise
from leanseg.engine.training import step as step_module
from leanseg.engine.training.optimiser import lr_scale
from leanseg.ops import ABN
from tests.engine.toy import MEAN, STD, Toy, batch, toy_loss, toy_step


def snapshot(step):
    state = step.state_dict()
    return copy.deepcopy([state["model"], state["optimiser"]])


def poisoned():
    images, masks = batch([0, 1])
    images = images.float()
    images[0, 3, 3, 0] = math.inf
    return images, masks


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_steps_equal_plain_pytorch_in_float64(name, fused):
    weights = [1.0, 3.0, 0.5]
    model, reference = Toy(aux=True), Toy(ABN, aux=True).double()
    reference.load_state_dict(model.state_dict())
    objective = toy_loss(fused=fused, class_weights=weights, smoothing=0.1)
    step = toy_step(model, name, objective, clip=0.2)
    groups = [
        {"params": [p], "rate": 0.02 if "backbone" in key else 0.06}
        | {"weight_decay": 0.01 if p.ndim == 4 else 0}
        for key, p in reference.named_parameters()
    ]
    plain = torch.optim.SGD(groups, momentum=0.9) if name == "sgd" else torch.optim.AdamW(groups)
    mean, std = (torch.tensor(values).double().view(3, 1, 1) for values in (MEAN, STD))
    for number, scale in enumerate((0.5, 1.0, 0.25)):
        images, masks = batch([number, number + 7])
        result = step([(images, masks)], scale)

        main, aux = (
            F.cross_entropy(
                F.interpolate(logits, (16, 16), mode="bilinear"),
                masks.long(),
                torch.tensor(weights).double(),
                ignore_index=255,
                label_smoothing=0.1,
            )
            for logits in reference((images.permute(0, 3, 1, 2) - mean) / std)
        )
        plain.zero_grad()
        (main + 0.4 * aux).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.2)
        for group in plain.param_groups:
            group["lr"] = group["rate"] * scale
        plain.step()
        assert norm > 0.2
        assert result.gradient_norm.item() == pytest.approx(norm.item(), rel=1e-4)
        assert result.loss.item() == pytest.approx((main + 0.4 * aux).item(), rel=1e-5)
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-4
    )


def test_accumulation_equals_the_joint_batch_though_ignored_counts_differ():
    joint, split = toy_step(optimiser="sgd"), toy_step(optimiser="sgd")
    joint.model.eval(), split.model.eval()
    parts = [batch([0, 13]), batch([3, 6])]
    assert (parts[0][1] == 255).sum() * 10 < (parts[1][1] == 255).sum()
    torch.testing.assert_close(split(parts).loss, joint([batch([0, 13, 3, 6])]).loss)
    torch.testing.assert_close(snapshot(split), snapshot(joint))


def test_dice_is_added_with_its_weight():
    plain, some, more = (
        toy_step(objective=toy_loss(dice=weight))([batch([0, 1])]).loss for weight in (0, 1, 3)
    )
    assert 0 < some - plain < 1
    torch.testing.assert_close(more - plain, 3 * (some - plain))


@pytest.mark.parametrize("fused", [True, False])
def test_a_batch_without_labels_gives_zero(fused):
    images, masks = batch([0, 1])
    result = toy_step(objective=toy_loss(fused=fused))([(images, masks.fill_(255))])
    assert result.loss == 0 and not result.skipped


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_step_that_is_not_finite_leaves_no_trace(name, precision):
    step, alone = (toy_step(optimiser=name, precision=precision) for _ in range(2))
    for number in range(2):  # the very first step too, when fused SGD has no momentum yet
        before = snapshot(step)
        result = step([poisoned()])
        assert result.skipped and result.failed
        torch.testing.assert_close(snapshot(step), before, atol=0, rtol=0)
        good = [batch([number, 4])]
        assert step(good).loss == alone(good).loss
    torch.testing.assert_close(snapshot(step), snapshot(alone), atol=0, rtol=0)


def test_a_bad_gradient_is_skipped_even_if_the_loss_is_finite():
    step = toy_step()
    step.model.head.bias.register_hook(lambda gradient: gradient * math.nan)
    before = snapshot(step)
    result = step([batch([0, 1])])
    assert result.loss.isfinite() and result.failed
    torch.testing.assert_close(snapshot(step), before, atol=0, rtol=0)


def test_a_dry_run_changes_nothing():
    step = toy_step()
    before = snapshot(step)
    assert step([batch([0, 1])], dry_run=True).gradient_norm > 0
    torch.testing.assert_close(snapshot(step), before, atol=0, rtol=0)


def test_float16_finds_its_loss_scale_and_follows_float32(monkeypatch):
    monkeypatch.setattr(step_module, "LOSS_SCALE_PATIENCE", 3)
    half, full = toy_step(optimiser="sgd", precision="fp16"), toy_step(optimiser="sgd")
    half.loss_scale.fill_(2.0**24)
    data, overflows = [batch([0, 1])], 0
    while (result := half(data)).skipped:
        assert not result.failed
        overflows += 1
    assert overflows > 0 and half.loss_scale == 2.0 ** (24 - overflows)
    torch.testing.assert_close(result.gradient_norm, full(data).gradient_norm, rtol=0.01, atol=0)
    torch.testing.assert_close(snapshot(half), snapshot(full), atol=2e-3, rtol=0.02)
    half.loss_scale.fill_(8.0)
    half(data), half(data)
    assert half.loss_scale == 16


def test_the_stock_loss_upsamples_in_float32():
    logits, masks = torch.randn(2, 3, 2, 2).bfloat16(), torch.randint(3, (2, 32, 32))
    full = torch.nn.functional.interpolate(logits.double(), (32, 32), mode="bilinear")
    expected = torch.nn.functional.cross_entropy(full, masks)
    loss = toy_loss(fused=False)(logits, None, masks, torch.tensor(masks.numel()), 1)
    assert float(loss) == pytest.approx(float(expected), rel=1e-6)


def test_backward_stays_on_the_thread_whose_cudnn_choices_forward_made():
    step, threaded = toy_step(), []
    step.model.head.weight.register_hook(
        lambda _: threaded.append(torch.autograd.is_multithreading_enabled())
    )
    step([batch([0, 1])])
    assert threaded == [False]


def test_the_step_reads_nothing_back_from_the_device():
    """A meta tensor has no value, so any decision on the host would raise."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    objective = toy_loss(class_weights=[1, 2, 3], dice=1.0)
    step = toy_step(Toy().to("meta"), objective=objective, precision="fp16", clip=1.0, ema=0.9)
    assert step([batch([0, 1]), batch([2, 3])]).skipped.is_meta
    real = toy_step(Toy(ABN), objective=toy_loss(fused=False), ema=0.9)
    with Reads():  # the optimiser too, which does not run on meta
        real([batch([0, 1])])


def test_a_compiled_step_equals_the_eager_one(monkeypatch):
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    compiled, eager = toy_step(compile=True), toy_step()
    for data in ([batch([0, 1])], [poisoned()], [batch([2, 3])]):
        torch.testing.assert_close(compiled(data).loss, eager(data).loss, equal_nan=True)
    torch.testing.assert_close(snapshot(compiled), snapshot(eager))


def test_normalise_is_channels_last_and_leaves_its_input_alone():
    images = batch([0, 1])[0].float()
    before = images.clone()
    result = Normalise(MEAN, STD)(images)
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result[:, 2], (before[..., 2] - 100) / 40)
    assert torch.equal(images, before)


@pytest.mark.parametrize(
    ("name", "pytorchs"),
    [
        ("poly", partial(lr_scheduler.PolynomialLR, total_iters=20, power=0.9)),
        ("cosine", partial(lr_scheduler.CosineAnnealingLR, T_max=20)),
        ("constant", partial(lr_scheduler.ConstantLR, factor=1.0)),
    ],
)
def test_a_schedule_warms_up_and_then_is_pytorchs(name, pytorchs):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference, optim = pytorchs(optimiser), OptimConfig(schedule=name, warmup_steps=3, power=0.9)
    for done, ramp in enumerate([0.25, 0.5, 0.75] + [1] * 17):
        assert lr_scale(optim, 20, done) == pytest.approx(ramp * reference.get_last_lr()[0])
        optimiser.step()
        reference.step()
