"""`torchrun train.py` on gloo."""

import shutil

import pytest
import safetensors.torch
import torch

from leanseg.cli import main
from leanseg.engine.records.checkpoints import checkpoint_files
from leanseg.engine.records.summary import read_summary
from tests.commands.training import (
    ended,
    has_steps,
    losses,
    posix_only,
    small,
    started,
    wait_for,
    write_export,
)

pytestmark = posix_only


@pytest.mark.parametrize("baseline", ["none", pytest.param("train", marks=pytest.mark.slow)])
@pytest.mark.long
def test_two_ranks_and_their_twins_give_the_losses_of_one_process(tmp_path, baseline):
    data, one, two = write_export(tmp_path / "data"), tmp_path / "one", tmp_path / "two"
    common = ("bn=inplace_sync", "train.steps=3", "data.crop=64", "optim.lr=1e-4")
    assert main(["train", *small(data, one, *common, "data.batch=4")]) == 0
    with started(small(data, two, *common, f"baseline={baseline}"), ranks=2) as process:
        status, output = ended(process)
    assert status == 0, output
    assert output.count("Plan:") == output.count("inplace_sync 3/3: loss") == 1
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    assert read_summary(two)["class_iou"] == pytest.approx(read_summary(one)["class_iou"], abs=2e-3)
    if baseline == "train":
        assert losses(two / "baseline") == pytest.approx(losses(one), rel=1e-4)
        assert read_summary(two)["baseline"]["ranks"] == 2
    ours, joint = (safetensors.torch.load_file(run / "model.safetensors") for run in (two, one))
    torch.testing.assert_close(ours, joint, atol=1e-3, rtol=1e-3)

    # A run may go on with another number of ranks, if a step's batch stays the same.
    assert main(["train", f"resume={two}", "train.steps=4", "baseline=none"]) == 2
    assert main(["train", f"resume={two}", "train.steps=4", "baseline=none", "data.batch=4"]) == 0
    assert max(checkpoint_files(two)) == 4
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_a_job_survives_sigterm_and_a_dead_rank_with_the_same_losses(tmp_path):
    data, alone, out = write_export(tmp_path / "data"), tmp_path / "alone", tmp_path / "run"
    common = ("train.steps=12", "model.dropout=0.1", "model.aux=true", "data.workers=1")
    with started(small(data, out, *common), ranks=2) as process:
        wait_for(process, has_steps(out, 2))
        process.terminate()
        output = ended(process)[1]
    assert output.count("To continue:") == output.count("torchrun --nproc-per-node 2") == 1, output
    (saved,) = checkpoint_files(out)

    with started([f"resume={out}"], ranks=2) as process:
        wait_for(process, has_steps(out, saved + 2))
        next(rank for rank in process.children() if rank.environ()["RANK"] == "1").kill()
        status, output = ended(process)
    assert status and "Rank 0 lost contact with another rank" in output, output

    for arguments in ([f"resume={out}"], small(data, alone, *common)):
        with started(arguments, ranks=2) as process:
            status, output = ended(process)
        assert status == 0 and "Warning" not in output, output
    assert losses(out) == losses(alone)
    shutil.rmtree(tmp_path)
