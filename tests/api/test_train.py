import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import leanseg
from leanseg import UserError
from leanseg.cli import main
from leanseg.engine.records.log import read_records
from tests.api.objects import (
    CLASSES,
    Net,
    cross_entropy,
    everything,
    global_state,
    pairs,
    seeded_net,
    small,
)
from tests.commands import training
from tests.commands.training import ROOT, losses, write_export


def stop_after(step, error=RuntimeError):
    def callback(record):
        if record.get("step") == step:
            raise error("the logger is down")

    return callback


def test_importing_loads_no_library():
    code = "import leanseg, sys; print({'torch', 'numpy', 'hydra'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == "set()"


def test_the_functions_give_what_the_commands_give(tmp_path, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10**7)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE", raising=False)
    cv2.setNumThreads(2)
    data, seen = write_export(tmp_path / "data"), []
    before = global_state()
    run = leanseg.train(training.small(data, tmp_path / "a"), callbacks=[seen.append])
    scores = leanseg.evaluate([f"weights={run.folder}", "evaluate.worst=0"])
    report = leanseg.check(["data=custom", f"data.root={data}", f"out={tmp_path / 'check'}"])
    leanseg.load(run.folder).predict(data / "val/images/val0.png")
    with pytest.raises(UserError, match="already holds a run"):
        leanseg.train(training.small(data, tmp_path / "a"))
    assert global_state() == before

    assert main(["train", *training.small(data, tmp_path / "b")]) == 0
    assert losses(run.folder) == losses(tmp_path / "b")
    assert seen == read_records(run.folder)
    assert run.summary == json.loads((run.folder / "summary.json").read_text())
    assert scores == json.loads((run.folder / "evaluation/evaluation.json").read_text())
    assert scores["miou"] == pytest.approx(run.summary["miou"], abs=1e-4)
    assert report == json.loads((tmp_path / "check/check.json").read_text())


def test_items_train_as_their_files_do(tmp_path):
    data = write_export(tmp_path / "data")

    def items(split):
        files = (sorted((data / split / kind).iterdir()) for kind in ("images", "masks"))
        return [tuple(map(PIL.Image.open, pair)) for pair in zip(*files, strict=True)]

    files = leanseg.train(
        small(tmp_path / "a", "data=custom", f"data.root={data}"), network=seeded_net()
    )
    given = everything(train_set=items("train"), val_set=items("val"), classes=None)
    run = leanseg.train(small(tmp_path / "b"), **given)
    assert losses(run.folder) == losses(files.folder)
    assert run.summary["miou"] == files.summary["miou"]
    assert list(run.summary["class_iou"]) == ["class_0", "class_1", "class_2"]


def test_a_run_leaves_its_objects_alone_and_repeats(tmp_path):
    given = everything(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=255))
    first = leanseg.train(small(tmp_path / "a", "baseline=train"), **given)
    with torch.no_grad():  # a notebook's leftovers, and workers, change nothing
        second = leanseg.train(small(tmp_path / "b", "data.workers=2"), **given)
    assert losses(first.folder) == losses(second.folder)
    assert losses(first.folder / "baseline") == pytest.approx(losses(first.folder), rel=1e-4)
    assert first.summary["baseline"]["bn"] == "standard"
    assert first.summary["activation_bytes"] < first.summary["baseline"]["activation_bytes"]

    network, fresh = given["network"], everything()
    torch.testing.assert_close(network.state_dict(), fresh["network"].state_dict(), rtol=0, atol=0)
    assert [type(part) for part in network.modules()] == [type(p) for p in Net().modules()]
    assert all(weight.grad is None for weight in network.parameters())
    np.testing.assert_equal(given["train_set"], fresh["train_set"])
    scores = leanseg.evaluate([f"weights={first.folder}"], network=Net(), val_set=given["val_set"])
    assert scores["class_iou"] == pytest.approx(first.summary["class_iou"], abs=1e-4)
    with pytest.raises(UserError, match="val_set="):
        leanseg.evaluate([f"weights={first.folder}"], network=Net())
    with pytest.raises(UserError, match="as network="):
        leanseg.evaluate([f"weights={first.folder}"], val_set=given["val_set"])


def test_a_loss_of_ones_own_gets_full_size_logits_and_trains_as_ours(tmp_path):
    seen = set()

    def loss(logits, masks):
        seen.add((logits.shape, logits.dtype, masks.shape, masks.dtype))
        return cross_entropy(logits, masks)

    own = leanseg.train(small(tmp_path / "a"), **everything(loss=loss))
    ours = leanseg.train(small(tmp_path / "b", "loss.dice=0"), **everything())
    assert losses(own.folder) == pytest.approx(losses(ours.folder), rel=1e-5)
    settings = ("train.precision=bf16", "train.accumulate=2", "train.steps=1")
    halves = leanseg.train(small(tmp_path / "c", *settings), **everything(loss=loss))
    assert losses(halves.folder) == pytest.approx(losses(ours.folder)[:1], rel=0.2)
    assert seen == {((2, 3, 32, 32), torch.float32, (2, 32, 32), torch.int64)}


def test_lambdas_and_hooks_inside_a_network_reach_its_copy(tmp_path):
    class Hooked(Net):
        def __init__(self):
            super().__init__()
            self.kept = {}
            self.body.register_forward_hook(lambda *call: self.kept.update(features=call[2]))
            self.steps = [lambda _, head=self.head: head(self.kept.pop("features"))]

        def forward(self, images):
            return self.steps[0](self.body(images))

    hooked = Hooked()
    hooked.load_state_dict(seeded_net().state_dict())
    run = leanseg.train(small(tmp_path / "a"), **everything(network=hooked))
    plain = leanseg.train(small(tmp_path / "b"), **everything())
    assert losses(run.folder) == pytest.approx(losses(plain.folder), rel=1e-5)
    image = pairs(1)[0][0]
    np.testing.assert_allclose(
        leanseg.load(run.folder, network=Hooked()).probabilities(image),
        leanseg.load(plain.folder, network=Net()).probabilities(image),
        atol=1e-5,
    )


def test_a_loss_that_uses_the_original_network_is_refused(tmp_path):
    network = Net()
    given = everything(
        network=network, loss=lambda x, y: cross_entropy(x, y) + network.head.weight.square().sum()
    )
    with pytest.raises(UserError, match="a copy of the module is trained"):
        leanseg.train(small(tmp_path / "a"), **given)
    network.head.weight.sum().backward()  # and the guard is gone again


def test_resume_with_the_objects_again(tmp_path, capsys):
    given = everything(loss=cross_entropy)
    whole = leanseg.train(small(tmp_path / "a", "baseline=train"), **given)
    with pytest.raises(RuntimeError, match="the logger is down"):
        leanseg.train(small(tmp_path / "b", "baseline=train"), **given, callbacks=[stop_after(2)])
    assert losses(tmp_path / "b") == losses(whole.folder)[:2]

    resume = [f"resume={tmp_path / 'b'}"]
    for name in ("network", "loss", "val_set"):
        with pytest.raises(UserError, match=f"was given its {name} in Python"):
            leanseg.train(resume, **given | {name: None})
    assert main(["train", *resume]) == 2
    assert "leanseg.train([" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"body\.0\.weight has shape \(4, 3, 3, 3\)"):
        leanseg.train(resume, **given | {"network": Net(width=4)})
    with pytest.raises(UserError, match="classes are no longer"):
        leanseg.train(resume, **given | {"classes": CLASSES[::-1]})

    # As after a restart: the module has other random weights, and the twin must not get those.
    again = given | {"network": seeded_net(1), "classes": None}
    seen = []
    run = leanseg.train(resume, **again, callbacks=[seen.append])
    assert seen[0]["step"] == 3
    for part in ("", "baseline"):
        assert losses(run.folder / part) == losses(whole.folder / part)
        weights = (load_file(each.folder / part / "model.safetensors") for each in (run, whole))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert leanseg.train(resume, **again).summary == run.summary


def test_a_resume_takes_no_new_object(tmp_path):
    leanseg.train(small(tmp_path / "a", "train.steps=1"), **everything())
    with pytest.raises(UserError, match="started without loss="):
        leanseg.train([f"resume={tmp_path / 'a'}"], **everything(loss=cross_entropy))


def test_an_interrupt_saves_and_says_how_to_go_on(tmp_path):
    def interrupt(record):
        if record.get("step") == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(
        KeyboardInterrupt, match=r"step 2\.\n.*leanseg\.train\(\['resume=.*network="
    ):
        leanseg.train(small(tmp_path / "a"), **everything(), callbacks=[interrupt])


def test_items_are_read_in_the_callers_thread_and_never_from_a_cache(tmp_path):
    class Rows:
        """Neither a lock nor a connection can be copied, or used from another thread."""

        def __init__(self):
            self.pairs, self.lock, self.base = (
                pairs(6),
                threading.Lock(),
                sqlite3.connect(":memory:"),
            )

        def __len__(self):
            return len(self.pairs)

        def __getitem__(self, index):
            image, mask = self.pairs[self.base.execute("select ?", (index,)).fetchone()[0]]
            return {"image": torch.from_numpy(image), "mask": torch.from_numpy(mask)[None]}

    rows = Rows()
    given = everything(train_set=rows, val_set=None)
    run = leanseg.train(small(tmp_path / "a", "baseline=memory"), **given)
    assert run.summary["baseline"]["peak_bytes"] > 0
    rows.pairs[4][1][9, 9] = 7
    with pytest.raises(UserError, match=r"train_set\[4\]: its mask has the value 7"):
        leanseg.train(small(tmp_path / "b"), **given)
    rows.base.close()


def test_check_counts_the_pixels_of_items(tmp_path):
    items = pairs(10)
    report = leanseg.check([f"out={tmp_path}", "data.crop=32"], train_set=items, classes=CLASSES)
    counts = np.bincount(np.concatenate([mask.ravel() for _, mask in items]))
    assert [each["pixels"] for each in report["classes"]] == counts[:3].tolist()
    assert report["splits"] == {"train": 8, "val": 2}


def changed(change):
    return {"train_set": [change(*pair) for pair in pairs(6)]}


@pytest.mark.parametrize(
    ("words", "changes", "message"),
    [
        ([], changed(lambda x, y: (x.transpose(2, 0, 1), y)), "with the bands first"),
        ([], changed(lambda x, y: (x, np.where(y == 255, -100, y))), "the value -100"),
        ([], changed(lambda x, y: (x, np.where(y == 255, 256, y))), "the value 256"),
        ([], changed(lambda x, y: (x, y / 255)), "ToTensor"),
        ([], changed(lambda x, y: (x, x)), "neither colours"),
        ([], changed(lambda x, y: (x, y[1:])), "its mask is 48×39"),
        ([], changed(lambda x, y: (x, y, "name")), "a tuple of 3"),
        ([], changed(lambda x, y: ("a.png", "b.png")), "is a str"),
        ([], changed(lambda x, y: (x, 255 * (y == 1))) | {"val_set": None}, "mask > 0"),
        ([], {"train_set": iter(pairs(2))}, "something with a length"),
        ([], {"train_set": torch.utils.data.DataLoader(pairs(2))}, "is a DataLoader"),
        ([], {"train_set": []}, "is empty"),
        ([], {"train_set": None}, "needs a train_set"),
        ([], {"classes": ["a", "a", "b"]}, "different names"),
        ([], {"classes": {"a", "b", "c"}}, "in the order"),
        ([], {"classes": CLASSES[:2]}, "the value 2"),
        ([], {"network": Net}, "made already"),
        ([], {"loss": nn.CrossEntropyLoss()}, "ignore_index=255"),
        ([], {"loss": nn.Linear(1, 1)}, "has parameters"),
        ([], {"loss": lambda x, y: x.sum((1, 2, 3))}, "one number"),
        ([], {"loss": lambda x, y: (x.argmax(1) == y).float().mean()}, "No gradient"),
        ([], {"callbacks": print}, "list of functions"),
        (["loss.dice=1"], {"loss": cross_entropy}, "loss.dice=1.0 would have no effect"),
        (["data.ignore=[0]"], {}, "would have no effect"),
        (["data.cache=true"], {}, "is for files"),
        (["data=camvid"], {}, "cannot both be used"),
        (["backbone=resnet18"], {}, "cannot both be used"),
        (["train.stpes=3"], {}, "train.steps"),
    ],
)
def test_mistakes_are_named(tmp_path, words, changes, message):
    with pytest.raises(UserError, match=message):
        leanseg.train(small(tmp_path / "a", *words), **everything(**changes))


@pytest.mark.parametrize("overrides", ["seed=1", {"seed": 1}, [1], Net()])
def test_overrides_are_a_list_of_words(overrides):
    with pytest.raises(UserError, match="list of key=value words"):
        leanseg.train(overrides)


def test_a_bug_in_a_data_set_keeps_its_own_error(tmp_path):
    class Buggy(list):
        def __getitem__(self, index):
            return {}[index]

    with pytest.raises(KeyError, match=r"train_set\[0\]"):
        leanseg.train(small(tmp_path / "a"), **everything(train_set=Buggy([1, 2])))


SCRIPT = """
import atexit, multiprocessing, os, sys
import leanseg, torch
from leanseg.engine.training.world import join_world
from tests.api.objects import cross_entropy, everything, global_state, pairs, seeded_net, small

if __name__ == "__main__":
    class Local:  # no other process can import it
        items = pairs(6)
        __len__ = lambda self: 6
        __getitem__ = lambda self, index: self.items[index]

    if "RANK" not in os.environ:
        multiprocessing.set_start_method("spawn")
    rank = int(os.environ.get("RANK", 0))
    given = everything(network=seeded_net(rank), train_set=Local())
    given["loss"] = lambda logits, masks: cross_entropy(logits, masks)
    before = global_state()
    callbacks = [lambda _: print("called on", rank)]
    atexit.register(lambda: world.size > 1 and print(f"left: {world.control()} {world.patient()}"))
    run = leanseg.train(small(*sys.argv[1:]), **given, callbacks=callbacks)
    world = join_world(torch.device("cpu"))
    assert global_state() == before
    print("scored", run.summary["miou"], file=sys.stderr)
"""


@pytest.mark.parametrize("ranks", [1, 2], ids=["spawned workers", "torchrun"])
@pytest.mark.long
def test_objects_that_pickle_cannot_send(tmp_path, ranks):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *([*launcher, "--nproc-per-node=2"] if ranks > 1 else [])]
    words = ["data.workers=1", *(["baseline=train", "bn=inplace_sync"] if ranks > 1 else [])]
    done = subprocess.run(
        [*command, tmp_path / "script.py", tmp_path / "a", *words],
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("called on 0") == 7 and "called on 1" not in done.stdout
    assert done.stderr.count("scored") == ranks
    # A group that outlives the exit handlers has threads that can abort the process.
    assert ranks == 1 or "left: None None" in done.stdout
    # Two ranks are one process with twice the batch, but for the mean of their own losses.
    here = leanseg.train(
        small(tmp_path / "b", f"data.batch={2 * ranks}", "loss.dice=0"), **everything()
    )
    assert losses(tmp_path / "a") == pytest.approx(
        losses(here.folder), rel=0.02 if ranks > 1 else 1e-5
    )
    if ranks > 1:
        assert losses(tmp_path / "a/baseline") == pytest.approx(losses(tmp_path / "a"), rel=1e-4)


def test_a_run_outlives_the_reader_of_its_output(tmp_path, monkeypatch):
    reader, pipe = os.pipe()
    os.close(reader)
    with open(pipe, "w", buffering=1) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert leanseg.train(small(tmp_path), **everything()).summary["finished"]


@training.posix_only
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_notice_saves_the_run_and_then_reaches_its_own_handler(tmp_path, name):
    def notify(record):
        if record.get("step") == 2:
            signal.raise_signal(number)

    number, saved = signal.Signals[name], []
    before = signal.signal(number, lambda *_: saved.extend(tmp_path.glob("checkpoints/*.pt")))
    try:
        with pytest.raises(leanseg.Stopped, match="after step 2") as stop:
            leanseg.train(small(tmp_path), **everything(), callbacks=[notify])
        assert stop.value.status == 128 + number and len(saved) == 1
        signal.signal(number, signal.SIG_IGN)  # as nohup does
        leanseg.train(small(tmp_path / "deaf"), **everything(), callbacks=[notify])
    finally:
        signal.signal(number, before)
