import torch

from leanseg.engine.training.step import StepResult
from leanseg.engine.training.timing import CpuEvent, LaunchedStep, read_back


def test_a_wait_counts_only_while_the_device_stands_idle():
    known, result = {"data_wait_seconds": 0.5}, StepResult(*torch.zeros(4))
    times = [(1, 1, 2), (2, 2.25, 3), (3, 9, 10)]
    pending = [LaunchedStep(known, [], result, tuple(map(CpuEvent, each))) for each in times]
    assert [row["data_wait_seconds"] for row in read_back(pending)] == [0, 0.25, 0.5]
