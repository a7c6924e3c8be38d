"""A slow loader in the loop: the cache comes on, or the run says once what to change."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from leanseg.engine.records.log import read_records
from leanseg.engine.training.loader_monitor import WINDOW, LoaderMonitor
from leanseg.engine.training.step import StepResult
from leanseg.engine.training.timing import LaunchedStep, read_back
from leanseg.engine.training.world import World
from tests.engine.toy import Samples, toy_trainer


def settings(faster=None, filling=0):
    return SimpleNamespace(
        is_limited_by_decoding=lambda _: faster is not None,
        cached_loader=lambda steps_left, say: faster,
        filling_steps=lambda: filling,
        advice=lambda: "Do this.",
    )


def said_after(waits, **options):
    said = []
    monitor = LoaderMonitor(settings(**options), World(), said.append)
    for done, wait in enumerate(waits, 1):
        monitor.add(1.0, wait)
        monitor.faster_loader(len(waits) - done)
    monitor.advise()
    return said


def test_a_wait_above_a_tenth_is_said_once_even_if_it_comes_in_bursts():
    assert said_after([0.09] * 3 * WINDOW) == []
    [line] = said_after([0, 0, 0, 0.8] * WINDOW)
    assert line == "Steps wait for data, for 20% of their own time. Do this."
    assert len(said_after([0.2] * 4)) == 1


def test_the_epoch_that_fills_the_cache_may_wait():
    assert said_after([5] * 103 + [0] * 20, faster="loader", filling=100) == []
    assert said_after([0, 0, 5] + [0] * 9, faster="loader") == []  # the new workers' start
    assert len(said_after([5] * 9, filling=100)) == 1  # data.cache=true, in too short a run
    assert len(said_after([5] * 150, faster="loader", filling=100)) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_changing_the_loader_in_a_run_skips_and_repeats_no_sample(tmp_path, workers):
    def losses(folder, switches):
        folder.mkdir()
        trainer = toy_trainer(folder, workers=workers, validate_every=0)
        faster = replace(trainer.loader, samples=Samples())
        trainer.loader_settings = settings(faster if switches else None)
        trainer.fit()
        assert (trainer.loader is faster) == switches
        return [record["loss"] for record in read_records(folder) if "loss" in record]

    assert losses(tmp_path / "a", True) == losses(tmp_path / "b", False)


def test_a_wait_counts_only_while_the_device_stands_idle():
    def at(seconds):
        return SimpleNamespace(time=seconds, elapsed_time=lambda end: 1000 * (end.time - seconds))

    result = StepResult(*torch.zeros(4))
    spans = [(1, 2), (2.25, 3), (9, 10)]
    known = {"data_wait_seconds": 0.5}
    pending = [LaunchedStep(known, [], 0, result, (at(start), at(end))) for start, end in spans]
    assert [row["data_wait_seconds"] for row in read_back(pending, at(1))] == [0, 0.25, 0.5]
