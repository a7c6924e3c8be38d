"""The loop on three gloo ranks: with two, the order of a sum could not matter."""

import json
import os
import signal
import socket

import pytest
import torch
from safetensors.torch import load_file

from leanseg.engine.records.checkpoints import newest_checkpoint
from leanseg.engine.records.log import read_records
from leanseg.engine.records.weights import FILE_NAME
from leanseg.engine.training.world import World, is_lost_rank, join_world
from leanseg.errors import Stopped, UserError
from leanseg.ops import InPlaceABNSync
from tests.engine.toy import Relabelled, Samples, Toy, saved_miou, toy_trainer
from tests.forks import on_ranks

RANKS = 3


def synchronised(folder, world, batch, accumulate=1, frozen=False):
    torch.manual_seed(0)
    model = Toy(InPlaceABNSync)
    if frozen:
        model.backbone[1].eval().train = lambda mode=True: None
    trainer = toy_trainer(folder, world=world, model=model, batch=batch, accumulate=accumulate)
    return trainer.fit()


def scenarios(rank, port, folder):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ.update(address, RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    world, seen = join_world(torch.device("cpu")), {}

    def resumed(name, **options):
        trainer = toy_trainer(folder / name, world=world, **options)
        if checkpoint := world.on_rank_zero(lambda: newest_checkpoint(folder / name, print)):
            trainer.restore(checkpoint)
        return trainer

    def at_step(trainer, number, on_rank, action):
        def hook(*_):
            if rank == on_rank and trainer.history.done + 1 == number:
                action(trainer)

        trainer.step.optimiser.register_step_post_hook(hook)
        return trainer

    synchronised(folder / "sync", world, batch=1)
    synchronised(folder / "accumulated", world, batch=1, accumulate=2, frozen=True)
    resumed("alone").fit()
    with pytest.raises(Stopped, match="after step 3"):  # one rank alone hears the signal
        at_step(resumed("broken"), 3, 2, lambda trainer: trainer.stop.ask(signal.SIGTERM)).fit()
    with pytest.raises(UserError, match=r"sample-33.png: cut off(.|\n)*after step 5"):
        resumed("broken", samples=Samples(unreadable=(33,))).fit()  # and one meets the bad file
    resumed("broken").fit()

    recipe = {"ema": 0.9, "patience": 2, "validate_every": 2, "steps": 30, "val": Relabelled()}
    seen["stopped"] = resumed("recipe", **recipe).fit().done
    with pytest.raises(Stopped):  # between validations, when the ranks' statistics differ
        at_step(resumed("recipe_broken", **recipe), 3, 1, lambda t: t.stop.ask(15)).fit()
    resumed("recipe_broken", **recipe).fit()
    resumed("no_average", **recipe | {"ema": 0}).fit(trial=6)
    soon = resumed("soon", **recipe | {"validate_every": 1, "patience": 1}).fit()
    seen["soon"] = [soon.done, bool(soon.peak_bytes and soon.step_seconds)]

    resumed("relabelled", steps=4).fit()
    seen["relabelled"] = resumed("relabelled", steps=5, val=Relabelled()).fit().best["val_miou"]

    poisoned = resumed("poisoned", samples=Samples(poisoned=(9,)))
    seen["skipped"] = poisoned.fit().skipped
    seen["weights"] = poisoned.step.model.head.weight.tolist()
    try:
        at_step(resumed("killed"), 3, 1, lambda _: os._exit(9)).fit()
    except RuntimeError as error:
        seen["lost"] = is_lost_rank(error)
    (folder / f"{rank}.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    on_ranks(scenarios, port, folder, statuses=(0, 9, 0))
    return folder


def column(run, key):
    return [record[key] for record in read_records(run) if key in record]


@pytest.mark.parametrize(("name", "batch"), [("sync", 3), ("accumulated", 6)])
@pytest.mark.long
def test_ranks_equal_one_process_and_count_each_validation_image_once(job, tmp_path, name, batch):
    synchronised(tmp_path, World(), batch, frozen=name == "accumulated")
    for key in ("loss", "gradient_norm", "val_miou", "val_pixel_accuracy"):  # 5 images on 3 ranks
        assert column(job / name, key) == pytest.approx(column(tmp_path, key), rel=1e-4)


def test_ranks_stop_together_and_resume_bit_for_bit(job):
    for key in ("step", "loss", "val_miou"):
        assert column(job / "broken", key) == column(job / "alone", key)
    ours, theirs = (load_file(job / name / FILE_NAME) for name in ("broken", "alone"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_ranks_average_and_stop_early_together_and_resume_bit_for_bit(job):
    seen = json.loads((job / "2.json").read_text())
    assert 6 <= seen["stopped"] == column(job / "recipe", "step")[-1] < 30
    for key in ("loss", "val_class_iou"):
        assert column(job / "recipe_broken", key) == column(job / "recipe", key)
    ours, theirs = (load_file(job / name / FILE_NAME) for name in ("recipe_broken", "recipe"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert saved_miou(job / "recipe", Relabelled()) == max(column(job / "recipe", "val_miou"))
    assert column(job / "recipe", "loss")[:6] == column(job / "no_average", "loss")
    assert seen["soon"] == [2, True]  # before the step that is measured first


def test_every_rank_has_the_saved_weights_score_on_new_labels(job):
    scores = [json.loads((job / f"{rank}.json").read_text())["relabelled"] for rank in (0, 2)]
    assert scores == pytest.approx([saved_miou(job / "relabelled", Relabelled())] * 2)


def test_all_ranks_skip_the_step_of_one_and_notice_its_death(job):
    first, last = (json.loads((job / f"{rank}.json").read_text()) for rank in (0, 2))
    assert first == last and first["skipped"] == 1 and first["lost"]
