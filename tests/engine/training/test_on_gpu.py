"""What only a real GPU can show of the trainer."""

import pytest
import torch

from leanseg.engine.gpu import within_the_card
from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.records.log import read_records
from leanseg.engine.training.trainer import Trainer
from leanseg.errors import is_out_of_memory
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step
from tests.engine.toy import Toy, batch, toy_loss, toy_step, toy_trainer

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.fixture
def no_waiting():
    """A switch that makes any synchronising call an error."""
    yield lambda on=True: torch.cuda.set_sync_debug_mode("error" if on else "default")
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("optimiser", "precision"), [("adamw", "fp16"), ("sgd", "fp32")])
def test_a_steady_step_with_every_option_never_waits(no_waiting, optimiser, precision):
    objective = toy_loss(class_weights=[1, 2, 3], dice=1.0, smoothing=0.1)
    step = toy_step(
        Toy(aux=True).to(GPU), optimiser, objective, precision=precision, clip=1.0, ema=0.9
    )
    batches = [tuple(t.pin_memory() for t in batch(numbers)) for numbers in ([0, 1], [2, 3])]
    step(batches)
    no_waiting()
    result = step(batches)
    no_waiting(False)
    assert result.loss.isfinite()


def test_the_loop_waits_only_for_its_readings(no_waiting, tmp_path, monkeypatch):
    trainer = toy_trainer(tmp_path, model=Toy(dropout=0.2).to(GPU), steps=12, validate_every=0)
    trainer.cfg.train.checkpoint_every, real = 0, Trainer._train_step

    def watched(self, loader):
        no_waiting(self.history.done > 0)
        real(self, loader)
        no_waiting(False)

    monkeypatch.setattr(Trainer, "_train_step", watched)
    assert trainer.fit().skipped == 0
    assert sum("loss" in record for record in read_records(tmp_path)) == 12


def test_recomputation_changes_no_gradient_while_cudnn_tunes(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    batches, gradients = [noise_batch(4, (96, 96), 19)], []
    for arm in ("max", "inplace"):
        step = build_step(Setting(backbone="resnet18"), RIVALS[arm], GPU)
        step.forward_backward(batches)
        gradients.append(torch.cat([weight.grad.flatten() for weight in step.model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() <= 1e-3 * gradients[1].norm()


def test_the_stock_loss_has_the_true_gradient_of_bfloat16_logits():
    logits = torch.randn(2, 19, 12, 12).bfloat16().contiguous(memory_format=torch.channels_last)
    masks = torch.randint(19, (2, 3, 3)).repeat_interleave(64, 1).repeat_interleave(64, 2).byte()

    def gradient(x, masks):
        loss = toy_loss(fused=False)(x.requires_grad_(), None, masks, x.new_ones(()), 1)
        return torch.autograd.grad(loss, x)[0].cpu().double()

    true = gradient(logits.double(), masks)
    assert (gradient(logits.to(GPU), masks.to(GPU)) - true).norm() < 0.01 * true.norm()


def test_a_trial_cannot_take_more_than_the_card_has():
    total = torch.cuda.mem_get_info(GPU)[1]
    with within_the_card(GPU), pytest.raises(RuntimeError) as refusal:
        assert torch.cuda.get_per_process_memory_fraction(GPU) < 1
        torch.empty(total, dtype=torch.uint8, device=GPU)
    assert is_out_of_memory(refusal.value)
    assert torch.cuda.get_per_process_memory_fraction(GPU) == 1
