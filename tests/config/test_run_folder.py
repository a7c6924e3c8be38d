"""What a kill at a run's start leaves is accepted again, and a user's files outlive that."""

import os
import shutil

import pytest

import leanseg
from leanseg.config.run_folder import claimed, discard_if_unsaved
from leanseg.errors import UserError
from tests.api.objects import everything, small


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def train(out):
    return leanseg.train(small(out, "train.steps=1"), **everything())


def test_a_kill_at_each_write_of_a_run_leaves_a_way_on(tmp_path, monkeypatch):
    run, replace, moments = tmp_path / "run", os.replace, []

    def copy_and_replace(source, target):
        if run in target.parents and not (run / "checkpoints").exists():
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        score = train(run).summary["miou"]
    del moments[2:-1]  # each is like one of the others
    begun = [(folder / "config.yaml").exists() for folder in moments]
    assert not begun[0] and begun[-1]
    for folder, has_begun in zip(moments, begun, strict=True):
        ways = {"out": small(folder, "train.steps=1"), "resume": [f"resume={folder}"]}
        right, wrong = ("resume", "out") if has_begun else ("out", "resume")
        with pytest.raises(UserError) as refusal:
            leanseg.train(ways[wrong], **everything())
        assert f"{right}={folder}" in str(refusal.value)
        assert leanseg.train(ways[right], **everything()).summary["miou"] == score
        assert not list(folder.glob("*.partial")) + list(folder.glob("tables/*.partial"))


def test_files_with_the_names_of_a_runs_first_ones_are_kept(tmp_path, capsys):
    write(tmp_path, "first_weights.safetensors", "first_weights_old1.safetensors")
    discard_if_unsaved(tmp_path)
    train(tmp_path)
    for number in (1, 2):
        assert (tmp_path / f"first_weights_old{number}.safetensors").read_text() == "mine"
    assert f"is now {tmp_path / 'first_weights_old2.safetensors'}" in capsys.readouterr().out


def test_a_run_that_saved_nothing_frees_its_folder(tmp_path):
    write(tmp_path, "config.yaml", "metrics.jsonl", "tables/pairs.csv", "notes.txt")
    discard_if_unsaved(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors", "checkpoints/a.pt"])
def test_a_folder_with_no_run_to_resume_is_not_said_to_have_one(tmp_path, name):
    write(tmp_path, name)
    with pytest.raises(UserError, match="another folder") as refusal:
        train(tmp_path)
    assert "resume=" not in str(refusal.value) and (tmp_path / name).read_text() == "mine"
    if name != "config.yaml":
        with pytest.raises(UserError, match="another out="):
            leanseg.train([f"resume={tmp_path}"])


@pytest.mark.skipif(os.name == "nt", reason="there a lock that is held cannot be removed")
def test_a_stale_lock_is_named_and_removing_it_helps(tmp_path):
    write(tmp_path, "notes.txt")
    with claimed(tmp_path, resuming=False):
        with pytest.raises(UserError) as refusal, claimed(tmp_path, resuming=False):
            pass
        os.remove(str(refusal.value).rpartition("remove ")[2].removesuffix("."))
        with claimed(tmp_path, resuming=False):
            pass
