"""`loss.focal` and `loss.ohem` in training: the step's loss, its estimate, and real runs."""

import shutil

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.config.schema import LossConfig
from leanseg.data.demo import open_demo
from leanseg.engine.memory.estimate.shapes import ShapeCounter
from leanseg.engine.memory.measure import PeakMemory
from leanseg.engine.training.objective import Objective
from tests.commands.training import losses, posix_only, small, train_on_two_ranks, write_export


@pytest.mark.parametrize("fused", ["true", "false"])
@pytest.mark.parametrize(("focal", "ohem"), [(2, 0), (0, 0.4), (0.5, 0.4)])
def test_a_batch_counts_by_its_labelled_weight_however_few_of_its_pixels_are_hard(
    fused, focal, ohem
):
    data_set = open_demo((32, 32))
    classes = len(data_set.classes)
    weights = torch.arange(1.0, classes + 1)
    words = f"loss.fused={fused} loss.focal={focal} loss.ohem={ohem} loss.aux_weight=0.5".split()
    cfg = load_config([*words, f"loss.class_weights={weights.tolist()}"])
    objective = Objective(cfg.loss, classes)
    heads = (4 * torch.randn(2, 2, classes, 3, 3)).requires_grad_()
    masks = torch.randint(classes, (2, 8, 8), dtype=torch.uint8)
    masks[0, :5] = 255
    labels, mass = masks[masks != 255].long(), torch.tensor(1000.0)

    def hard_mean(logits):
        full = F.interpolate(logits.double(), (8, 8), mode="bilinear").movedim(1, -1)
        p = full[masks != 255].softmax(1).gather(1, labels[:, None])[:, 0]
        counts = weights[labels] * (p < (ohem or 2))
        return -(counts * (1 - p) ** focal * p.log()).sum() / counts.sum()

    wanted = (hard_mean(heads[0]) + 0.5 * hard_mean(heads[1])) * weights[labels].sum() / mass
    found = objective(*heads, masks, mass, 3)
    torch.testing.assert_close(found, wanted.float())
    torch.testing.assert_close(*(torch.autograd.grad(loss, heads) for loss in (found, wanted)))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("focal", [0.0, 2.0])
def test_shapes_alone_tell_the_memory(fused, focal):
    def run(logits, masks):
        loss = Objective(LossConfig(fused=fused, focal=focal, ohem=0.7), 19)
        torch.autograd.grad(loss(logits, None, masks, logits.new_ones(()), 1), logits)

    logits = torch.randn(2, 19, 32, 32).contiguous(memory_format=torch.channels_last)
    masks = torch.randint(19, (2, 128, 128), dtype=torch.uint8)
    shapes = logits.to("meta").requires_grad_(), masks.to("meta")
    with PeakMemory("cpu") as memory:
        run(logits.requires_grad_(), masks)
    with ShapeCounter("cpu", (), {}) as counter:
        run(*shapes)
    assert counter.peaks[0] == pytest.approx(memory.added_bytes, rel=0.05)


def weights_of(run):
    return safetensors.torch.load((run / "model.safetensors").read_bytes())


@posix_only
@pytest.mark.long
def test_a_resume_two_ranks_and_the_twin_give_the_same_losses(tmp_path):
    data, one, two = write_export(tmp_path / "data"), tmp_path / "one", tmp_path / "two"
    # Hard pixels are averaged by batch, and the twin's norms see one batch: so both runs have the
    # same batches, which one process accumulates. The threshold is chance among three classes.
    common = ("loss.focal=2", "loss.ohem=0.33", "train.steps=3", "data.crop=64", "optim.lr=1e-4")
    alone = ("train.accumulate=2", "train.checkpoint_every=2")
    assert main(["train", *small(data, one, *common, *alone)]) == 0
    whole, weights = losses(one), weights_of(one)
    for name in ("summary.json", "model.safetensors", "step-00000003.pt"):
        next(one.rglob(name)).unlink()
    assert main(["train", f"resume={one}"]) == 0
    assert losses(one) == whole
    torch.testing.assert_close(weights_of(one), weights, rtol=0, atol=0)

    train_on_two_ranks(small(data, two, *common, "baseline=train"))
    assert losses(two) == pytest.approx(whole, rel=1e-3)
    assert losses(two / "baseline") == pytest.approx(whole, rel=1e-3)
    shutil.rmtree(tmp_path)
