"""Models that earlier releases pickled whole, after a training step, still work.

Each file is named for the commit that wrote it. It holds a model, an input, and the output and
the gradients of `model(input).sin().sum()`. "layers" has hand-placed layers of every kind.
"converted" has a residual block, a SiLU, a SyncBatchNorm and a norm that `convert` left alone.
"""

import copy
import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from leanseg.ops import conversion_report, revert
from tests.ops.conversion.checks import share_kept

NAMES = [
    f"{kind}-{commit}" for kind in ("layers", "converted") for commit in ("efff6f0", "6f6c59d")
]


@pytest.fixture(params=NAMES)
def stored(request):
    data = gzip.decompress((Path(__file__).parent / f"stored/{request.param}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


def assert_gives_the_stored_results(model, stored):
    for _ in range(2):  # without a plan, and with one
        model.zero_grad()
        output = model(stored["input"])
        output.sin().sum().backward()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
        torch.testing.assert_close((output, gradients), (stored["output"], stored["gradients"]))


def test_it_gives_the_stored_results(stored):
    assert_gives_the_stored_results(stored["model"], stored)


def test_its_batch_norms_are_reported_as_converted(stored):
    kinds = nn.BatchNorm2d, nn.SyncBatchNorm
    norms = [name for name, part in stored["model"].named_modules() if isinstance(part, kinds)]
    report = conversion_report(stored["model"])
    assert (list(report.converted), report.left_alone, report.exact_zeros) == (norms, {}, {})


def test_it_saves_memory(stored):
    model = stored["model"]
    assert share_kept(revert(copy.deepcopy(model)), model, channels=2) < 0.8


def test_it_pickles_again(stored):
    model = pickle.loads(pickle.dumps(stored["model"]))
    assert_gives_the_stored_results(model, stored)
    assert share_kept(revert(stored["model"]), model, channels=2) < 0.8


def test_it_reverts(stored):
    model = revert(stored["model"])
    assert b"leanseg" not in pickle.dumps(model)
    assert_gives_the_stored_results(model, stored)
