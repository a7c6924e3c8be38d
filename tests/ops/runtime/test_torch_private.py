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
from leanseg.ops.runtime.torch_private import BROKEN, PARTS
from tests.commands.training import losses, small, write_export
from tests.ops.reference import Reference, bytes_left_by, make_layer
from tests.ops.runtime.changed_torch import change, import_again, remove


def path_of(ending):
    (path,) = (path for path in PARTS if path.endswith(ending))
    return path


def always(value):
    return lambda _: lambda *args, **kwargs: value


def off_by(step):
    return lambda count: lambda x: count(x) + step


def new_signature(_):
    return lambda self, other, *, required: None


CHANGES = [
    *[(key, always(False)) for key in ("_is_zerotensor", "_transforms_active")],
    *[(key, off_by(n)) for key in ("._use_count", "_storage_Use_Count") for n in (-1, 1)],
    ("._use_count", always(1)),
    ("_storage_Use_Count", always(2)),
    ("_is_fwd_grad_enabled", always(True)),
    ("._version", lambda _: 0),
    *[(key, always(None)) for key in ("_default_hooks", "_assert_async", "_foreach_copy_")],
    ("DisableTorchFunction", lambda _: nullcontext),
    ("_get_sequence_nr", always(0)),
    ("_lazy_clone", always(None)),
    *[
        (key, new_signature)
        for key in (
            *("_default_hooks", "_disable_current_modes", "_disable_dynamo"),
            *("_check_input_dim", "_shutdown_workers", "_bf16_supported"),
        )
    ],
    (":SyncBatchNorm", lambda _: SimpleNamespace(forward=new_signature(None))),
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
    assert not BROKEN
    assert torch_private.NormBase is nn.modules.batchnorm._NormBase
    assert torch_private.BatchNorm is nn.modules.batchnorm._BatchNorm


@pytest.mark.parametrize("path", PARTS)
def test_a_missing_part(monkeypatch, path):
    assert path in import_again(monkeypatch, lambda patch: remove(patch, path))
    assert_right()


@pytest.mark.parametrize(("key", "how"), CHANGES, ids=[key for key, _ in CHANGES])
def test_a_changed_part(monkeypatch, key, how):
    path = path_of(key)
    assert import_again(monkeypatch, lambda patch: change(patch, path, how)) == [path]
    assert_right()


def test_without_use_counts_the_layer_still_keeps_only_its_output(monkeypatch):
    import_again(monkeypatch, lambda patch: remove(patch, path_of("_storage_Use_Count")))
    layer, x = InPlaceABN(4), torch.randn(8, 4, 16, 16, requires_grad=True)
    assert bytes_left_by(lambda: layer(x * 2)) < 1.5 * x.nbytes


def test_a_model_converted_under_an_earlier_torch_runs_and_reverts(monkeypatch):
    model, x = network(), torch.randn(2, 3, 4, 4).double()
    expected, stored = model(x), pickle.dumps(convert(model))
    import_again(monkeypatch, lambda patch: remove(patch, path_of("_get_sequence_nr")))
    model = pickle.loads(stored)
    torch.testing.assert_close(model(x), expected)
    assert type(revert(model)[1]) is nn.BatchNorm2d


def test_revert_refuses_to_make_a_layer_that_would_not_run(monkeypatch):
    import_again(monkeypatch, lambda patch: remove(patch, path_of("_check_input_dim")))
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
    assert all(path.replace(":", ".") in done.stderr for path in PARTS)
    summary = read_summary(tmp_path / "run")
    assert summary["peak_bytes"] is summary["activation_bytes"] is None
    assert summary["backend"] == "standard" and summary["skipped_steps"] == 0
    assert len(losses(tmp_path / "run")) == 3 and (tmp_path / "run/model.safetensors").exists()
