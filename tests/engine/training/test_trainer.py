"""The loop's logs, its resumption and its faults, on a toy network."""

import io
import multiprocessing
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from leanseg import signals
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.checkpoints import checkpoint_files, newest_checkpoint, read_checkpoint
from leanseg.engine.records.log import read_records
from leanseg.engine.training.trainer import READ_EVERY
from leanseg.errors import Stopped, UserError
from tests.engine.toy import Samples, toy_trainer

FIRST_VERSION = Path(__file__).parents[1] / "formats" / "checkpoint-v1.pt"


def results(folder):
    """What must not depend on interruptions."""
    keys = ("step", "loss", "lr", "val_step", "val_miou", "skipped")
    return [{key: record[key] for key in keys if key in record} for record in read_records(folder)]


def charts(folder):
    """Every value in the event files, without the purging that TensorBoard's readers do."""
    found = {}
    for path in sorted(folder.glob("tensorboard/*/*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value))
    return found


def resume(folder, said=None, **options):
    trainer = toy_trainer(folder, **options)
    trainer.restore(newest_checkpoint(folder, ([] if said is None else said).append))
    return trainer.fit()


def after_steps(trainer, count, action):
    def hook(*_):
        if trainer.history.done + 1 == count:
            action()

    trainer.step.optimiser.register_step_post_hook(hook)
    return trainer


def crash():
    raise SystemExit


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    toy_trainer(folder).fit()
    return folder


def assert_same_run(folder, alone):
    assert results(folder) == results(alone)
    for tag in ("train/loss", "train/lr", "val/mIoU", "val/image_label_prediction"):
        assert charts(folder)[tag] == charts(alone)[tag]
    ours, theirs = (safetensors.torch.load_file(f / "model.safetensors") for f in (folder, alone))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_the_logs_hold_every_step_and_every_chart(alone):
    records = read_records(alone)
    steps = [record for record in records if "step" in record]
    assert [record["step"] for record in steps] == list(range(1, 9))
    assert [r["val_step"] for r in records if not {"step", "loss", "lr"} & r.keys()] == [4, 8]
    drawn = charts(alone)
    losses = [value.simple_value for _, value in drawn["train/loss"]]
    assert losses == pytest.approx([record["loss"] for record in steps])
    assert {"val_IoU/b", "memory/peak_MiB", "time/step_seconds", "time/data_wait_seconds"} < {
        *drawn
    }
    last = records[-1]
    assert drawn["val/Dice"][-1][1].simple_value == pytest.approx(last["val_dice"])
    for title in ("Dice", "precision", "recall"):
        value = drawn[f"val_{title}/b"][-1][1].simple_value
        assert value == pytest.approx(last[f"val_class_{title.lower()}"]["b"])
    picture = drawn["val/image_label_prediction"][0][1].image
    size = PIL.Image.open(io.BytesIO(picture.encoded_image_string)).size
    assert size == (picture.width, picture.height)
    assert list(checkpoint_files(alone)) == [8, 6]


def test_the_best_weights_are_kept_and_not_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(Confusion, "miou", lambda _: {4: 0.9, 8: 0.1}[trainer.history.done])
    trainer = toy_trainer(tmp_path, checkpoint_every=0)
    assert trainer.fit().best["val_step"] == 4
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    at_four = read_checkpoint(checkpoint_files(tmp_path)[4])["state"]["model"]
    torch.testing.assert_close(saved, dict(at_four), atol=0, rtol=0)


@pytest.mark.parametrize(("at", "workers"), [(4, 0), (6, 2), (8, 1)])
def test_a_crash_resumes_exactly_with_no_gap_and_no_repeat(tmp_path, alone, at, workers):
    with pytest.raises(SystemExit):
        after_steps(toy_trainer(tmp_path), at, crash).fit()
    with open(tmp_path / "metrics.jsonl", "ab") as file:
        file.write(b'{"step": 99, "lo')
    resume(tmp_path, workers=workers)
    assert_same_run(tmp_path, alone)


@pytest.mark.parametrize(("at", "number"), [(3, signal.SIGINT), (4, signal.SIGTERM), (8, 15)])
def test_a_signal_saves_and_a_validation_cut_short_is_made_up(tmp_path, alone, at, number):
    trainer = after_steps(toy_trainer(tmp_path, workers=2), at, lambda: signal.raise_signal(number))
    with pytest.raises(Stopped) as stop, trainer.stop.listening():
        trainer.fit()
    assert stop.value.status == 128 + number
    assert not multiprocessing.active_children()
    assert next(iter(checkpoint_files(tmp_path))) == at
    resume(tmp_path)
    assert_same_run(tmp_path, alone)


def test_a_second_ctrl_c_stops_at_once_unless_it_is_an_echo_of_the_first(tmp_path, monkeypatch):
    def press_twice(seconds_apart):
        times = iter([0, seconds_apart])
        monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: next(times)))
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    for apart, outcome, saved in ((0.01, Stopped, 3), (2, KeyboardInterrupt, 2)):
        folder = tmp_path / str(apart)
        trainer = after_steps(toy_trainer(folder, workers=1), 3, partial(press_twice, apart))
        with pytest.raises(outcome), trainer.stop.listening():
            trainer.fit()
        assert max(checkpoint_files(folder)) == saved and not multiprocessing.active_children()


def flip_a_bit_in_the_weights(path):
    weights = read_checkpoint(path)["state"]["model"]["head.bias"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


class Code:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path.parent / "ran"),)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit_in_the_weights,
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save({"weights": torch.ones(1)}, path),
        lambda path: torch.save(read_checkpoint(path) | {"setting": Code(path)}, path),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, alone, damage):
    shutil.copytree(alone, tmp_path, dirs_exist_ok=True)
    damage(checkpoint_files(tmp_path)[8])
    resume(tmp_path, said := [])
    assert len(said) == 1 and "step-00000008.pt is damaged" in said[0]
    assert not (tmp_path / "checkpoints" / "ran").exists()
    assert_same_run(tmp_path, alone)
    for path in checkpoint_files(tmp_path).values():
        damage(path)
    with pytest.raises(UserError, match="Every checkpoint"):
        resume(tmp_path)


def test_no_damaged_byte_gets_through_or_raises(tmp_path):
    whole, path = FIRST_VERSION.read_bytes(), tmp_path / "step-1.pt"
    expected = read_checkpoint(FIRST_VERSION)["state"]
    attributes = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"/data/0")) + 38
    for place in [attributes, *range(0, len(whole), 61)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x59]) + whole[place + 1 :])
        if content := read_checkpoint(path):  # padding, or a header's field that nothing uses
            torch.testing.assert_close(content["state"], expected, atol=0, rtol=0)


def test_a_checkpoint_of_the_first_format_version_still_resumes(tmp_path, alone):
    trainer = toy_trainer(tmp_path)
    trainer.restore(read_checkpoint(FIRST_VERSION))
    assert trainer.history.done == 4 and trainer.history.best["val_step"] == 4
    assert trainer.fit().done == 8
    assert results(tmp_path)[3]["loss"] == pytest.approx(results(alone)[8]["loss"], rel=1e-3)


def test_a_newer_format_version_is_refused(tmp_path):
    torch.save(read_checkpoint(FIRST_VERSION) | {"format_version": 3}, tmp_path / "new.pt")
    with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
        read_checkpoint(tmp_path / "new.pt")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("name", "at", "intact"),
    [("checkpoints/step-00000006.pt", 5, [4, 2]), ("model.safetensors", 3, [2])],
)
def test_a_full_disk_is_a_clear_error_and_harms_nothing(tmp_path, alone, name, at, intact):
    def fill_the_disk():
        (tmp_path / f"{name}.partial").symlink_to("/dev/full")

    with pytest.raises(UserError, match=f"Cannot write .*{name}: No space left"):
        after_steps(toy_trainer(tmp_path), at, fill_the_disk).fit()
    assert not list(tmp_path.rglob("*.partial"))
    assert [n for n, path in checkpoint_files(tmp_path).items() if read_checkpoint(path)] == intact
    resume(tmp_path)
    assert_same_run(tmp_path, alone)


def test_a_bad_sample_costs_one_step(tmp_path, capsys):
    history = toy_trainer(tmp_path, samples=Samples(poisoned=(5,))).fit()
    assert [r["step"] for r in results(tmp_path) if r.get("loss", 0) is None] == [3]
    assert history.skipped == 1
    assert "Step 3 is skipped" in (out := capsys.readouterr().out) and "sample-5.png" in out


def test_a_loss_that_stays_bad_stops_the_run_and_names_the_samples(tmp_path):
    samples = Samples(poisoned=range(8, 99))
    with pytest.raises(UserError, match=r"10 steps in a row, up to step 14.*: sample-8.png, sam"):
        toy_trainer(tmp_path, steps=30, samples=samples).fit()
    assert list(checkpoint_files(tmp_path)) == [4, 2]  # the good ones are still there


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("bad", "saved"), [({"samples": Samples(unreadable=(3,))}, 1), ({"val": Samples((), (3,))}, 4)]
)
def test_an_image_that_goes_bad_is_named_and_the_run_saved(tmp_path, alone, workers, bad, saved):
    with pytest.raises(UserError, match=r"^sample-3\.png: cut off") as error:
        toy_trainer(tmp_path, workers=workers, **bad).fit()
    assert "Traceback" not in str(error.value) and not multiprocessing.active_children()
    assert next(iter(checkpoint_files(tmp_path))) == saved
    resume(tmp_path)
    assert_same_run(tmp_path, alone)


def test_reading_several_steps_at_once_as_on_a_gpu_changes_nothing(tmp_path, alone, monkeypatch):
    monkeypatch.setitem(READ_EVERY, "cpu", 3)
    toy_trainer(tmp_path).fit()
    assert_same_run(tmp_path, alone)
