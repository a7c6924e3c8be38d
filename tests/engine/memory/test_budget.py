import psutil
import pytest
import torch

from leanseg.engine.memory.budget import choose_budget, container_room
from leanseg.errors import is_out_of_memory
from leanseg.sizes import GIB

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_a_given_size_is_all_for_tensors_on_a_cpu_but_not_on_a_card():
    assert choose_budget(CPU, 11 * GIB).tensors == 11 * GIB
    assert 9 * GIB < choose_budget(CUDA, 11 * GIB).tensors < 10.5 * GIB
    assert choose_budget(CUDA, 11 * GIB, reserve=0).tensors == 11 * GIB


def test_the_default_is_free_memory():
    budget = choose_budget(CPU, None)
    assert 0 < budget.tensors < budget.total < psutil.virtual_memory().total
    assert "free memory" in str(budget)


@pytest.mark.parametrize(("limit", "rooms"), [("1000\n", [500]), ("max\n", [])])
def test_a_container_limit_counts_but_its_file_cache_does_not(tmp_path, limit, rooms):
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.current").write_text("700\n")
    (tmp_path / "memory.stat").write_text("anon 400\ninactive_file 200\n")
    assert container_room(tmp_path) == rooms


def test_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatch:
        torch.ones(2) + torch.ones(3)
    assert is_out_of_memory(too_large.value)
    assert is_out_of_memory(torch.OutOfMemoryError())
    assert not is_out_of_memory(mismatch.value)
