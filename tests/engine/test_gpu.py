"""The messages and settings for GPUs, against a mock of torch.cuda."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from leanseg.engine.gpu import GpuBusy, require_usable, within_the_card
from leanseg.errors import UserError, is_out_of_memory

CARD = torch.device("cuda", 0)


def refusal(monkeypatch, words, kind=UserError):
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(f"CUDA error: {words}")))
    with pytest.raises(kind) as caught:
        require_usable.__wrapped__(CARD)
    return str(caught.value)


@pytest.mark.parametrize(("major", "advice"), [(6, "whl/cu126"), (13, "newest CUDA")])
def test_a_card_that_torch_has_no_code_for(monkeypatch, major, advice):
    card = SimpleNamespace(name="Some Card", major=major, minor=1)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120"])
    text = refusal(monkeypatch, "no kernel image is available for execution on the device")
    assert f"Some Card (sm_{major}1), only for sm_75, sm_120" in text
    assert advice in text and "train.device=cpu" in text


def test_a_busy_card_is_told_from_other_faults(monkeypatch):
    words = "CUDA-capable device(s) is/are busy or unavailable"
    assert "exclusive mode" in refusal(monkeypatch, words, GpuBusy)
    assert "illegal" in refusal(monkeypatch, "an illegal memory access", RuntimeError)


@pytest.mark.parametrize(("users_limit", "inside"), [(1.0, 0.7), (0.5, 0.5), (2e8, 0.7)])
def test_a_trial_is_held_to_the_free_memory_of_the_card(monkeypatch, users_limit, inside):
    limits = [users_limit]
    for name, function in {
        "get_per_process_memory_fraction": lambda _: limits[-1],
        "set_per_process_memory_fraction": lambda share, _: limits.append(share),
        "mem_get_info": lambda _: (60, 100),
        "memory_reserved": lambda _: 10,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with pytest.raises(MemoryError), within_the_card(CARD):
        raise MemoryError
    assert limits == [users_limit, inside, min(users_limit, 1)]


@pytest.mark.parametrize(
    "words",
    [
        "FIND was unable to find an engine to execute this computation after trying 3 plans.",
        "GET was unable to find an engine to execute this computation",
        "miopenStatusAllocFailed",
    ],
)
def test_a_convolution_without_room_for_its_workspace_is_out_of_memory(words):
    assert is_out_of_memory(RuntimeError(words))
