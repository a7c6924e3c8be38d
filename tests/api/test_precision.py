"""torch's settings for float32: each call has its own, and gives the user's back."""

import pytest
import torch

import leanseg
from tests.api.objects import Net, everything, pairs, small
from tests.forks import ended, python

backends = torch.backends
ON_GPU = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
ON_CPU = backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul
SETTINGS = [
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'; backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.cudnn.conv.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('medium')",
]


def readings():
    found = [each.fp32_precision for each in (backends, backends.cudnn, *ON_GPU, *ON_CPU)]
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:  # it disagrees with the newer settings
            found.append(None)
    return found


def readings_without_the_levels():
    with backends.flags("none"):
        level, backends.cudnn.fp32_precision = backends.cudnn.fp32_precision, "none"
        found = readings()
        backends.cudnn.fp32_precision = level
    return found


class Watched(Net):
    seen = frozenset()

    def forward(self, images):
        Watched.seen |= {tuple(each.fp32_precision for each in (*ON_GPU, *ON_CPU))}
        return super().forward(images)


def check_calls(folder):
    before = readings(), readings_without_the_levels()
    for precision, on_gpu in (("tf32", "tf32"), ("fp32", "ieee")):
        words = small(f"{folder}/{precision}", "train.steps=1", f"train.precision={precision}")

        def forget(record):  # the passes that only found the network's shape
            if "step" in record:
                Watched.seen = frozenset()

        run = leanseg.train(words, **everything(network=Watched()), callbacks=[forget])
        assert Watched.seen == {(on_gpu,) * 3 + ("ieee",) * 3}
    model = leanseg.load(run.folder, network=Watched())
    for _ in range(2):
        Watched.seen = frozenset()
        model.predict(pairs(1)[0][0])
    assert Watched.seen == {("ieee",) * 6}
    assert (readings(), readings_without_the_levels()) == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_call_has_its_own_precision_and_restores_the_users(setting, tmp_path):
    """In a process each, since some of these settings cannot be undone."""
    code = f"from tests.api.test_precision import *; {setting}; check_calls({str(tmp_path)!r})"
    with python("-c", code) as process:
        status, output = ended(process)
    assert status == 0, output
