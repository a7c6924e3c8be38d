"""The check at first use passes the kernels, and fails a back end with any one fault."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from leanseg.ops.abn import backends
from leanseg.ops.abn.backends import torch_backend
from leanseg.ops.abn.backends.self_check import self_check

CPU = torch.device("cpu")


def test_the_kernels_pass_and_leave_no_trace():
    pytest.importorskip("triton")
    from leanseg.ops.abn.backends import triton_backend

    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    random_state = torch.get_rng_state()
    with torch.autocast(device.type), torch.inference_mode():
        self_check(triton_backend, device)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("function", "spoil"),
    [
        ("statistics", lambda result, arguments: result[:, 2].mul_(1.01)),
        ("channel_table", lambda result, arguments: arguments[1].batches.add_(1)),
        ("apply", lambda result, arguments: arguments[1].view(-1)[-1].fill_(torch.nan)),
        ("gradient_sums", lambda result, arguments: result[1].neg_()),
        ("input_gradient", lambda result, arguments: arguments[2].view(-1)[-1].add_(1)),
    ],
)
def test_a_fault_is_found(function, spoil):
    def faulty(*arguments):
        result = getattr(torch_backend, function)(*arguments)
        spoil(result, arguments)
        return result

    with pytest.raises(RuntimeError, match="self-check failed"):
        self_check(SimpleNamespace(**vars(torch_backend) | {function: faulty}), CPU)


@pytest.mark.parametrize("fault", ["self-check failed", "triton_backend"])
def test_a_gpu_falls_back_with_one_warning(monkeypatch, fault):
    def fail(backend, device):
        raise RuntimeError(fault)

    if fault == "triton_backend":  # as when Triton is not installed
        monkeypatch.setitem(sys.modules, "leanseg.ops.abn.backends.triton_backend", None)
    else:
        pytest.importorskip("triton")
    monkeypatch.setattr("leanseg.ops.abn.backends.self_check.self_check", fail)
    monkeypatch.delenv("LEANSEG_BACKEND", raising=False)
    device = torch.device("cuda", 100 + len(fault))  # the choice is remembered by device
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.backend_name(device) for _ in range(2)] == ["torch", "torch"]
        assert backends.backend_for(device) is torch_backend
    assert len(caught) == 1 and fault in str(caught[0].message)
