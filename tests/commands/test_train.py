"""`leanseg train` in this process: its files, its options, and changes to a resumed run."""

import json
import os
import runpy
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leanseg.cli import main
from leanseg.commands import train
from leanseg.config.load import load_config
from leanseg.config.run_folder import claimed
from leanseg.config.saved import read_config
from leanseg.data.demo import open_demo
from leanseg.engine.device import pick_precision
from leanseg.engine.memory.planning.resolve import (
    anchor_paths,
    balanced_weights,
    run_length,
    settled,
)
from leanseg.engine.records.checkpoints import checkpoint_files, read_checkpoint
from leanseg.engine.records.log import read_records
from leanseg.engine.records.summary import SHARED_KEYS, read_summary
from leanseg.engine.training import loader
from leanseg.engine.training.step import TrainStep, make_step
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.reports import baseline
from leanseg.reports.twin import DOES_NOT_FIT, GPU_IS_BUSY
from tests.commands.training import ROOT, end_twins_with, losses, posix_only, small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(["train", *small(data, out, "train.steps=4", "train.checkpoint_every=2")]) == 0
    return out


@pytest.fixture
def halfway(finished, tmp_path):
    """The same run, as a kill after its third step would leave it."""
    ignore = shutil.ignore_patterns("summary.json", "model.safetensors", "step-00000004.pt")
    return shutil.copytree(finished, tmp_path / "halfway", ignore=ignore)


def contents(run):
    return {path: path.stat().st_mtime_ns for path in run.rglob("*.*") if path.name != ".lock"}


def test_the_summary_has_what_was_measured(finished):
    summary = json.loads((finished / "summary.json").read_text())
    assert set(SHARED_KEYS) < set(summary) and summary["baseline"] is None
    assert summary["miou"] == pytest.approx(sum(summary["class_iou"].values()) / 3)
    weights = (finished / "model.safetensors").stat().st_size
    assert summary["activation_bytes"] > 0
    assert 2 * weights < summary["peak_bytes"] - summary["activation_bytes"] < 3 * weights
    assert summary["backend"] in ("cpu", "torch") and summary["step_seconds"] > 0


def test_a_folder_with_another_run_or_a_live_one_is_refused(data, finished, capsys):
    before = contents(finished)
    assert main(["train", *small(data, finished)]) == 2
    assert f"resume={finished}" in capsys.readouterr().err
    with claimed(finished, resuming=True):
        assert main(["train", f"resume={finished}"]) == 2
    assert "still going" in capsys.readouterr().err
    assert main(["train", f"resume={finished}"]) == 0
    assert "has finished" in capsys.readouterr().out
    assert contents(finished) == before


def test_a_run_started_inside_the_data_writes_nothing_there(data, monkeypatch, capsys):
    monkeypatch.chdir(data)
    assert main(["train", "data=custom", "data.root=."]) == 2
    assert "out=" in capsys.readouterr().err and not (data / "runs").exists()


def test_an_out_that_cannot_be_written_is_a_clear_error(data, tmp_path, capsys):
    (tmp_path / "file").touch()
    for out in (tmp_path / "file", tmp_path / "file" / "run"):
        assert main(["train", *small(data, out)]) == 2
        assert f"Cannot write {out}" in capsys.readouterr().err


@contextmanager
def as_a_user():
    """Root may write anywhere."""
    before = os.geteuid()
    os.seteuid(before or 65534)
    try:
        yield
    finally:
        os.seteuid(before)


@posix_only
def test_a_read_only_out_is_a_clear_error(data):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        locked = Path(name)
        locked.chmod(0o555)
        for out in (locked, locked / "run"):
            cfg = load_config(small(data, out))
            with pytest.raises(UserError, match=r"Cannot write .*: Permission denied"), as_a_user():
                train.run(cfg)
        assert not list(locked.iterdir())


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(run)
    assert main(["train", f"resume={run}", "train.steps=5"]) == 2
    assert f"init={run}" in capsys.readouterr().err and contents(run) == before


def test_a_finished_run_says_that_new_settings_were_not_measured(finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    assert main(["train", f"resume={run}", "memory.recompute=max"]) == 0
    assert "those of its old settings" in capsys.readouterr().out


def test_a_wrong_back_end_is_one_line(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LEANSEG_BACKEND", "cuda")
    assert main(["train", *small(data, tmp_path / "run")]) == 2
    assert capsys.readouterr().err.startswith("error: LEANSEG_BACKEND=cuda: choose")


def test_a_root_from_a_config_file_may_start_at_home():
    cfg = load_config(["data=camvid", "data.root='~/camvid'"])
    anchor_paths(cfg)
    assert Path(cfg.data.root) == Path.home() / "camvid"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_shared_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))  # a block of shared memory is a file


@pytest.mark.skipif(sys.platform != "linux", reason="needs workers that are forked")
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("fault", "words"), [(die, "worker died"), (fill_shared_memory, "is full")]
)
def test_a_fault_in_a_loader_worker_is_a_message_and_no_hang(
    data, tmp_path, monkeypatch, capsys, split, fault, words
):
    read = loader._Reader.__getitem__

    def read_after_the_fault(reader, number):
        if isinstance(reader.read.__self__, loader.Loader) == (split == "train"):
            fault()
        return read(reader, number)

    monkeypatch.setattr(loader._Reader, "__getitem__", read_after_the_fault)
    if fault is not die:  # torch looks for dead workers only once a timeout has passed
        monkeypatch.setattr(loader, "DataLoader", partial(loader.DataLoader, timeout=60))
    assert main(["train", *small(data, tmp_path, "data.workers=1", "train.steps=1")]) == 1
    err = capsys.readouterr().err
    assert words in err and "--shm-size" in err and f"resume={tmp_path}" in err


def test_a_run_refused_before_it_starts_leaves_nothing(data, tmp_path, capsys):
    for mistake in (
        [f"init={tmp_path}/no.pt"],
        ["loss.class_weights=[1,2]"],
        [f"baseline={tmp_path}"],
        ["data.batch=1", "data.crop=16"],
    ):
        assert main(["train", *small(data, tmp_path / "run", *mistake)]) == 2
        assert not (tmp_path / "run").exists() and "To continue" not in capsys.readouterr().err


def test_a_resume_refuses_what_would_change_the_samples(halfway, capsys):
    before = contents(halfway)
    for change, words in (("data.batch=4", "2 images a step"), ("train.steps=1", "2 are done")):
        assert main(["train", f"resume={halfway}", change]) == 2
        assert words in capsys.readouterr().err
    assert contents(halfway) == before


def test_a_longer_run_announces_its_new_rate(finished, halfway, capsys):
    assert main(["train", f"resume={halfway}", "train.steps=5"]) == 0
    was, now = (read_records(run)[2]["lr"] for run in (finished, halfway))
    out = capsys.readouterr().out
    assert f"rate at step 3 changes from {was:.3g} to {now:.3g}" in out and now > was
    assert "train.steps changes from 4 to 5" in out
    assert len(losses(halfway)) == read_config(halfway / "config.yaml").train.steps == 5


def test_the_norm_and_recomputation_may_change_on_resuming(finished, halfway, capsys):
    assert main(["train", f"resume={halfway}", "bn=standard", "memory.recompute=max"]) == 0
    assert "bn.name changes from inplace to standard" in capsys.readouterr().out
    assert losses(halfway) == pytest.approx(losses(finished), rel=1e-3)
    assert read_summary(halfway)["backend"] == "standard"


def test_a_run_goes_on_without_an_image_that_went_bad(tmp_path, monkeypatch, capsys):
    data, out, update = write_export(tmp_path / "data"), tmp_path / "run", TrainStep.__call__
    victim = data / "val" / "images" / "val1.png"

    def cut_off(*arguments, **options):
        os.truncate(victim, 60)
        return update(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", cut_off)
        assert main(["train", *small(data, out, "train.steps=1")]) == 2
    err = capsys.readouterr().err
    assert str(victim) in err and f"resume={out}" in err and list(checkpoint_files(out)) == [1]
    assert main(["train", f"resume={out}", "data.skip_bad=true"]) == 0
    assert read_summary(out)["miou"] is not None


def test_fine_tuning_follows_its_model_with_a_frozen_backbone_and_a_batch_of_one(
    data, finished, tmp_path, capsys
):
    overrides = [item for item in small(data, tmp_path) if not item.startswith(("back", "model"))]
    overrides += [f"init={finished}", "backbone.frozen=true", "data.batch=1", "train.steps=2"]
    overrides += ["loss.class_weights=balanced", "loss.dice=0.5", "train.accumulate=2"]
    assert main(["train", *overrides, f"baseline={finished}"]) == 0
    assert "backbone=resnet18, as in the model" in (out := capsys.readouterr().out)
    old, new = (safetensors.torch.load_file(r / "model.safetensors") for r in (finished, tmp_path))
    moved = {key for key in old if not torch.equal(old[key], new[key])}
    assert "head.classifier.weight" in moved and all(key.startswith("head.") for key in moved)
    assert torch.allclose(old["head.classifier.weight"], new["head.classifier.weight"], atol=0.05)

    assert read_summary(tmp_path)["baseline"]["miou"] == read_summary(finished)["miou"]
    assert "It also differs in" in out and losses(tmp_path / "baseline_earlier") == losses(finished)


def test_a_twin_that_does_not_fit_is_a_result_with_an_estimate(
    finished, halfway, monkeypatch, capsys
):
    end_twins_with(monkeypatch, DOES_NOT_FIT)
    for more, reason in (([], "ran out of memory"), (["memory.budget=50MiB"], "memory.budget")):
        assert main(["train", f"resume={halfway}", "baseline=memory", *more]) == 0
        twin = read_summary(halfway)["baseline"]
        assert twin["estimated"] and not twin["fits"] and twin["miou"] is None
        assert twin["peak_bytes"] == pytest.approx(read_summary(finished)["peak_bytes"], rel=0.2)
        assert reason in (out := capsys.readouterr().out) and " ~" in out


def test_the_twin_runs_in_this_process_if_the_gpu_takes_only_one(finished, halfway, monkeypatch):
    end_twins_with(monkeypatch, GPU_IS_BUSY)
    assert main(["train", f"resume={halfway}", "baseline=train"]) == 0
    twin = read_summary(halfway)["baseline"]
    assert twin["backend"] == "standard" and not twin["estimated"]
    assert losses(halfway / "baseline")[0] == pytest.approx(losses(finished)[0], rel=1e-4)


def test_a_rank_whose_own_twin_does_not_fit_waits_for_no_other(monkeypatch):
    monkeypatch.setattr(baseline, "train_twin", lambda *_: DOES_NOT_FIT)
    with pytest.raises(UserError, match="out of memory on rank 1"):
        baseline.run_twin_here(load_config([]), True, World(rank=1, size=2), None)


def test_a_resume_on_a_machine_without_the_folder_says_to_share_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GROUP_RANK", "1")
    assert main(["train", f"resume={tmp_path}"]) == 2
    assert "shared disk" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_cudnn_rounds_to_tf32_only_when_asked(monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", precision != "tf32")
    cfg = load_config([f"train.precision={precision}"])
    step = make_step(cfg, torch.nn.Conv2d(3, 3, 1), open_demo((32, 32)), torch.device("cpu"))
    assert torch.backends.cudnn.allow_tf32 == (precision == "tf32")
    assert (step.dtype == torch.float32) == (precision != "bf16")


def test_advice_after_running_out_of_memory_names_no_folder_that_is_taken(
    data, halfway, tmp_path, monkeypatch, capsys
):
    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(train, "out_of_memory_advice", lambda cfg, _: " ".join(cfg.overrides))
    monkeypatch.setattr(TrainStep, "__call__", exhaust)
    assert main(["train", *small(data, tmp_path / "new")]) == 2
    assert f"out={tmp_path / 'new'}" in capsys.readouterr().err and not (tmp_path / "new").exists()
    assert main(["train", f"resume={halfway}"]) == 2
    err = capsys.readouterr().err
    assert "out=" not in err and f"resume={halfway}" in err and checkpoint_files(halfway)

    monkeypatch.setattr(train, "settled", exhaust)  # before there is a size to advise on
    assert main(["train", *small(data, tmp_path / "new")]) == 2
    assert "Out of memory" in capsys.readouterr().err


def test_the_run_length_follows_the_data():
    data_set = open_demo((64, 64))  # 8,192 images

    def length(images_per_step, *overrides):
        return run_length(load_config(overrides), data_set, images_per_step)

    assert length(64, "data.crop=64") == 3850  # 30 epochs
    assert length(64, "data.crop=32") == 15400  # four crops an image
    assert (length(4096, "data.crop=64"), length(1, "data.crop=64")) == (300, 40000)
    for overrides, steps in (([], 512), (["train.steps=7"], 7)):
        cfg = load_config(["train.epochs=0.5", "data.batch=4", *overrides])
        assert settled(cfg, data_set, torch.device("cpu"), ranks=2).train.steps == steps


def test_balanced_weights_favour_rare_classes():
    background, *objects = balanced_weights(open_demo((32, 32)))
    assert 0 < background < 1 < min(objects) and max(objects) < 36 * background


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_is_bfloat16_only_in_hardware(monkeypatch, native, precision):
    monkeypatch.setattr("leanseg.engine.device.cpu_has_bfloat16", lambda: native)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert pick_precision(load_config([]), torch.device("cpu")) == precision


@pytest.mark.slow
def test_a_compiled_model_trains_alike_and_saves_plain_keys(data, finished, tmp_path):
    assert main(["train", *small(data, tmp_path, "train.steps=4", "train.compile=true")]) == 0
    assert losses(tmp_path)[:2] == pytest.approx(losses(finished)[:2], rel=1e-2)
    ours, plain = (read_checkpoint(checkpoint_files(r)[4]) for r in (tmp_path, finished))
    assert ours["state"]["model"].keys() == plain["state"]["model"].keys()


def test_the_optimiser_step_is_at_most_seven_calls_below_the_script(data, tmp_path, monkeypatch):
    package, stacks = Path(train.__file__).parents[1], []

    def note_the_callers(*_):
        frames = traceback.extract_stack()
        stacks.append([f.name for f in frames if Path(f.filename).is_relative_to(package)])

    monkeypatch.setattr(sys, "argv", ["train.py", *small(data, tmp_path)])
    with register_optimizer_step_pre_hook(note_the_callers), pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
    assert len(stacks) == 6
    assert max(len([*callers, "step"]) for callers in stacks) <= 7, stacks[0]
