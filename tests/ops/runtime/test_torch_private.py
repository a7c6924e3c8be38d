"""A private part of torch that is missing or has changed costs a saving, and never a result."""

import copy
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg.engine.records.summary import read_summary
from leanseg.models.layers import Conv
from leanseg.ops import InPlaceABN, conversion_report, convert, revert, upsample_cross_entropy
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.torch_private import PARTS
from tests.commands.training import losses, small, write_export
from tests.ops.reference import Reference, bytes_left_by, make_layer
from tests.ops.runtime.changed_torch import change, import_again, remove


def always(value):
    return lambda _: lambda *args, **kwargs: value


def off_by(step):
    return lambda count: lambda x: count(x) + step


def new_signature(_):
    return lambda self, other, *, required: None


CHANGES = [
    *[(key, always(False)) for key in ("is_zero_tensor", "in_func_transform")],
    *[(key, off_by(n)) for key in ("tensor_use_count", "storage_use_count") for n in (-1, 1)],
    ("tensor_use_count", always(1)),
    ("storage_use_count", always(2)),
    ("forward_grad_enabled", always(True)),
    ("version_of", lambda _: 0),
    *[(key, always(None)) for key in ("current_saved_tensor_hooks", "assert_async", "copy_each")],
    ("no_function_modes", lambda _: nullcontext),
    ("nodes_made", always(0)),
    ("lazy_clone", always(None)),
    *[
        (key, new_signature)
        for key in (
            *("current_saved_tensor_hooks", "without_dispatch_modes", "outside_graph"),
            *("rank_check", "stop_workers", "cpu_has_bfloat16"),
        )
    ],
    ("SyncBatchNormFunction", lambda _: SimpleNamespace(forward=new_signature(None))),
]


def network():
    return nn.Sequential(Conv(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 1)).double()


def results(norm, model, loss):
    """Every use here has a second reader of the layer's input, which must not be overwritten."""
    x = torch.arange(96.0).double().cos().view(2, 3, 4, 4).requires_grad_()
    saved, viewed, whole, hooked, reentered = (x * k for k in range(1, 6))
    earlier, view = saved.sin(), viewed[:1]
    total = norm(saved) + earlier + norm(viewed) + view + norm(whole[:]) + whole + norm(x.exp())
    total = total + checkpoint(norm, hooked, use_reentrant=False)
    total = total + checkpoint(norm, reentered, use_reentrant=True)
    value = loss(model(total), torch.arange(128).view(2, 8, 8) % 3)
    value.backward()
    return value, x.grad, [p.grad for p in (*norm.parameters(), *model.parameters())]


def stock_loss(logits, target):
    return F.cross_entropy(F.interpolate(logits, target.shape[1:], mode="bilinear"), target)


def assert_right():
    layer, model = make_layer(3, dtype=torch.float64), network()
    expected = results(Reference(layer), copy.deepcopy(model), stock_loss)
    torch.testing.assert_close(results(layer, convert(model), upsample_cross_entropy), expected)
    assert bool(conversion_report(model).converted) == torch_private.CAN_RECORD


def test_this_torch_suits():
    assert not torch_private.BROKEN
    assert torch_private.NormBase is nn.modules.batchnorm._NormBase
    assert torch_private.BatchNorm is nn.modules.batchnorm._BatchNorm


@pytest.mark.parametrize("key", PARTS)
def test_a_missing_part(monkeypatch, key):
    assert PARTS[key].name in import_again(monkeypatch, lambda patch: remove(patch, PARTS[key]))
    assert_right()


@pytest.mark.parametrize(("key", "how"), CHANGES, ids=[key for key, _ in CHANGES])
def test_a_changed_part(monkeypatch, key, how):
    broken = import_again(monkeypatch, lambda patch: change(patch, PARTS[key].path, how))
    assert list(broken) == [PARTS[key].name]
    assert_right()


def test_without_use_counts_the_layer_still_keeps_only_its_output(monkeypatch):
    import_again(monkeypatch, lambda patch: remove(patch, PARTS["storage_use_count"]))
    layer, x = InPlaceABN(4), torch.randn(8, 4, 16, 16, requires_grad=True)
    assert bytes_left_by(lambda: layer(x * 2)) < 1.5 * x.nbytes


def test_a_model_converted_under_an_earlier_torch_runs_and_reverts(monkeypatch):
    model, x = network(), torch.randn(2, 3, 4, 4).double()
    expected, stored = model(x), pickle.dumps(convert(model))
    import_again(monkeypatch, lambda patch: remove(patch, PARTS["nodes_made"]))
    model = pickle.loads(stored)
    torch.testing.assert_close(model(x), expected)
    assert type(revert(model)[1]) is nn.BatchNorm2d


def test_revert_refuses_to_make_a_layer_that_would_not_run(monkeypatch):
    import_again(monkeypatch, lambda patch: remove(patch, PARTS["rank_check"]))
    with pytest.raises(RuntimeError, match=r"leanseg\.ops\.ABN"):
        revert(InPlaceABN(3))


def test_import_is_harmless_and_a_run_trains_with_every_part_gone(tmp_path):
    options = "train.steps=3", "data.workers=1", "memory.recompute=max", "memory.budget=8GiB"
    arguments = small(write_export(tmp_path / "data"), tmp_path / "run", *options)
    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.runtime.train_on_changed_torch", *arguments],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("leanseg: private parts") == 1
    assert all(part.name in done.stderr for part in PARTS.values())
    summary = read_summary(tmp_path / "run")
    assert summary["peak_bytes"] is summary["activation_bytes"] is None
    assert summary["backend"] == "standard" and summary["skipped_steps"] == 0
    assert len(losses(tmp_path / "run")) == 3 and (tmp_path / "run/model.safetensors").exists()
