"""The launch code, run against a mock driver with two GPUs, and the grids that it chooses."""

import itertools

import pytest

pytest.importorskip("triton")

from leanseg.ops.abn.backends.triton_plan import MAX_CHANNELS, THREADS, plan
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.runtime.triton_launch import MAX_PROGRAMS, Launch
from tests.ops.triton_mock_gpu import H100, in_subprocess

CROPS = [(8, 97), (8, 64), (1, 33), (16, 128), (3, 7), (40, 2049)]  # the last is over 2³¹ elements
CASES = {
    **{("nchw", n, side): {"geometry": [n, 256, side * side]} for n, side in CROPS},
    **{("nhwc", n, side): {"geometry": [n * side * side, 256, 1]} for n, side in CROPS},
    "over 2³² pixels": {"geometry": [2**33, 256, 1]},
    "other GPU": {"geometry": [8 * 97 * 97, 256, 1], "device": 1},
    "inference": {"geometry": [4096, 256, 1], "training": False, "recording": False},
    "misaligned": {
        "geometry": [4096, 256, 1],
        "training": False,
        "recording": False,
        "misaligned": True,
    },
}


@pytest.fixture(scope="module")
def runs():
    results = in_subprocess("launch", [case | {"dtype": "bfloat16"} for case in CASES.values()])
    return dict(zip(CASES, results, strict=True))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_new_crop_compiles_nothing(runs, layout):
    first, *others = (
        {each["binary"] for each in runs[layout, *crop]["launches"]} for crop in CROPS
    )
    assert len(first) == 6
    assert all(binaries <= first for binaries in others)


def test_a_misaligned_tensor_gets_its_own_kernel(runs):
    aligned, misaligned = (runs[name]["launches"] for name in ("inference", "misaligned"))
    assert [each["kernel"] for each in aligned] == ["channel_table", "apply"]
    assert aligned[1]["binary"] != misaligned[1]["binary"]


def test_the_tensors_own_device_and_stream(runs):
    for name, run in runs.items():
        device = CASES[name].get("device", 0)
        for launch in run["launches"]:
            assert (launch["device"], launch["loaded_on"]) == (device, device)
            assert launch["stream"] == 100 + device
        assert run["after"] == 0


def test_grids_and_numbers_fit_their_types(runs):
    for run in runs.values():
        assert len(run["launches"]) <= 6
        for launch in run["launches"]:
            assert 1 <= launch["grid"][0] <= MAX_PROGRAMS and launch["grid"][1:] == [1, 1]
            for kind, value in launch["numbers"].values():
                assert isinstance(value, int if kind[0] == "i" else float)
                assert kind != "i32" or abs(value) < 2**31
    for launch in runs["over 2³² pixels"]["launches"]:
        if launch["kernel"] not in ("channel_table", "merge_sums"):
            assert launch["numbers"]["outer"] == ["i64", 2**33]
            assert launch["numbers"]["inner"][0] == "i64"


@pytest.mark.parametrize(("channels", "side"), [(64, 512), (256, 128), (1024, 65), (2048, 33)])
def test_the_grid_fills_an_h100(channels, side):
    for batch, item_size, inputs in itertools.product([2, 16], [2, 4], [1, 2, 3]):
        planes = plan(Geometry(batch, channels, side * side), item_size, True, inputs, False, H100)
        pixels = plan(
            Geometry(batch * side * side, channels, 1), item_size, True, inputs, False, H100
        )
        room = H100.multiprocessors * (65536 // (THREADS * pixels.registers))
        assert room * THREADS * pixels.tile.depth * inputs * 16 >= H100.multiprocessors * 2**15
        assert planes.programs >= room
        assert 0.9 * room <= pixels.programs <= room  # one wave, with no stragglers


def test_what_cannot_be_launched_is_refused():
    with pytest.raises(ValueError, match="CUDA allows"):
        Launch(None, 0, MAX_PROGRAMS + 1, ())
    with pytest.raises(ValueError, match="LEANSEG_BACKEND=torch"):
        plan(Geometry(2, MAX_CHANNELS + 1, 1), 4, True, 2, False, H100)
    assert plan(Geometry(2**20, MAX_CHANNELS, 3), 4, True, 2, False, H100).programs <= MAX_PROGRAMS
