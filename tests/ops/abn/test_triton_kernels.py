"""The Triton kernels with a GPU's own tiles and grids, which the other tests' interpreter skips."""

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.backends import torch_backend, triton_backend, triton_plan
from leanseg.ops.abn.backends.interface import Norm, Partial, Table
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kernels.abn import channels as channel_kernels
from leanseg.ops.kernels.abn.tiles import locate
from leanseg.ops.runtime.triton_launch import INTERPRETED, Launch, kernel
from tests.ops.reference import assert_matches, channels_last, make_layer, run

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
RELU, LEAKY, ELU = ("relu", 0.0), ("leaky_relu", 0.01), ("elu", 1.3)
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="watches Triton's interpreter")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Without a GPU: a GPU's tiling for a single SM, with every access checked."""
    monkeypatch.setenv("LEANSEG_BACKEND", "triton")
    if not INTERPRETED:
        return None
    from tests.ops.triton_interpreter import check_memory_accesses, use_gpu_tiles

    use_gpu_tiles(monkeypatch)
    monkeypatch.setattr(triton_plan, "PLANE_WAVES", 2)
    return check_memory_accesses(monkeypatch)


def shifted(tensor):
    """The same values and strides, one element past an aligned address."""
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "activation", "with_residual"),
    [
        ((3, 3, 65, 65), "nchw", torch.bfloat16, RELU, False),  # planes longer than a tile
        ((9, 3, 17, 17), "nchw", torch.float32, LEAKY, True),  # several planes a tile
        ((70, 2, 1, 3), "nchw", torch.float16, RELU, False),  # nothing but edges
        ((40, 3, 3, 5), "nchw", torch.bfloat16, ELU, True),  # one vector a plane
        ((2, 3, 16, 16), "nchw", torch.float64, ELU, False),  # no edges
        ((5, 1, 9, 9), "nchw", torch.float32, RELU, False),  # one channel
        ((2, 256, 7, 7), "nhwc", torch.bfloat16, RELU, True),  # two blocks of channels
        ((3, 72, 7, 7), "nhwc", torch.float16, LEAKY, False),  # a partly empty block
        ((2, 19, 9, 9), "nhwc", torch.float32, ELU, True),  # rows that no vector fits
        ((2, 6, 9, 9), "nhwc", torch.float64, RELU, False),
        ((3, 3, 9, 9), "nchw", torch.bfloat16, ELU, False),  # saturated, so it keeps its input
        ((3, 3, 19, 19), "shifted nchw", torch.float16, RELU, True),
        ((2, 8, 5, 5), "shifted nhwc", torch.bfloat16, LEAKY, True),
    ],
)
def test_gpu_tiles_match_float64(shape, layout, dtype, activation, with_residual):
    layer = make_layer(shape[1], activation, DEVICE, dtype)
    x, residual, dy = (torch.randn(shape).to(DEVICE, dtype) for _ in range(3))
    if "nhwc" in layout:
        x, residual, dy = map(channels_last, (x, residual, dy))
    if "shifted" in layout:
        residual, dy = shifted(residual), shifted(dy)
    assert_matches(layer, x, residual if with_residual else None, dy)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_variance_survives_a_large_mean_and_an_unusual_first_tile(layout):
    x = 1000 + 0.01 * torch.randn(6, 4, 31, 31)
    x[0] += 0.5
    layer = make_layer(4, device=DEVICE, momentum=1.0)
    layer(layout(x).to(DEVICE))
    wanted = x.double().var((0, 2, 3))
    torch.testing.assert_close(layer.running_var.cpu().double(), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("name", ["leaky_relu", "elu"])
def test_table_of_many_parts_matches_the_torch_back_end(momentum, name):
    partials = torch.rand(300, Partial.ROWS, 21, dtype=torch.float64) + 1
    partials[:, Partial.COUNT] = torch.randint(0, 4, (300, 1))  # some parts are empty
    partials[:, Partial.M2] *= partials[:, Partial.COUNT] > 0
    activation = resolve_activation(name, 0.5, torch.float64)
    state = [*(torch.rand(4, 21, dtype=torch.float64) + 0.1), torch.tensor(6)]
    results = []
    for backend in (torch_backend, triton_backend):
        own = [tensor.to(DEVICE, copy=True) for tensor in state]
        norm = Norm(*own, momentum, 1e-3, True)
        results.append([backend.channel_table(partials.to(DEVICE), norm, activation), *own])
    torch.testing.assert_close(results[1], results[0], rtol=1e-12, atol=0)
    assert results[1][-1] == 7


def test_kernels_name_the_rows_as_the_interface_does():
    renamed = {
        (Partial, "MEAN"): "PART_MEAN",
        (Partial, "ROWS"): "PART_ROWS",
        (Table, "COUNT"): "TOTAL",
    }
    for rows in (Partial, Table):
        for name, row in vars(rows).items():
            if name.isupper() and (rows, name) != (Table, "ROWS"):
                assert getattr(channel_kernels, renamed.get((rows, name), name)).value == row


@interpreter_only
def test_three_launches_each_way(launches):
    assert_matches(make_layer(8), channels_last(torch.randn(4, 8, 9, 9)))
    assert [name for name, _ in launches] == [
        *("statistics", "channel_table", "apply"),
        *("gradient_sums", "merge_sums", "input_gradient"),
    ]


@interpreter_only
def test_frozen_statistics_need_no_statistics_pass(launches):
    assert_matches(make_layer(8).eval(), torch.randn(4, 8, 9, 9))
    assert [name for name, _ in launches[:2]] == ["channel_table", "apply"]


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize(("activation", "inplace"), [(RELU, True), (LEAKY, False)])
def test_keeping_the_input_never_waits_for_the_gpu(activation, inplace):
    layer = make_layer(16, activation, DEVICE, inplace=inplace)
    x = torch.randn(4, 16, 9, 9, device=DEVICE)
    run(layer, x, None, x)  # the self-check at first use does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(layer, x, None, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["dx"].isfinite().all()


@interpreter_only
def test_the_checker_sees_races_and_stray_stores():
    from triton.runtime.errors import InterpreterError

    tensor = torch.zeros(4)
    Launch(store_at, 0, 4, (1,))(tensor)
    with pytest.raises(AssertionError, match="written twice"):
        Launch(store_at, 0, 2, (0,))(tensor)
    with pytest.raises(InterpreterError, match="outside every tensor"):
        Launch(store_at, 0, 5, (1,))(tensor)


@kernel
def store_at(tensor, step: tl.int32):
    at = tensor + tl.program_id(0) * step
    tl.store(at, tl.load(at) + 1)


@kernel
def last_offset(
    out,
    tile: tl.int64,
    outer: tl.int64,
    channels: tl.int32,
    inner: tl.int64,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
):
    """The largest offset that a tile of the last channels reaches."""
    channel = channels - TILE.channels + tl.arange(0, TILE.channels)
    place = locate(tile.to(tl.int64), channel, outer, channels, inner, TILE, EDGE)
    tl.store(out, tl.max(tl.where(place[1], place[0], tl.load(out))))


@pytest.mark.parametrize(
    "geometry",
    [
        (2**26 + 5, 256, 1),
        (2**33 + 1, 128, 1),
        (4097, 256, 4104),
        (4097, 256, 4099),
        (2, 130, 2**35),
    ],
)
def test_offsets_have_64_bits(geometry):
    outer, channels, inner = geometry
    tile = triton_plan.plan(
        Geometry(*geometry), 2, True, 2, False, triton_plan.Machine(1, INTERPRETED)
    ).tile
    edge = inner % 8 == 3  # the tensor's last element is then in an edge
    rows = 2 * outer if edge else outer * inner // 8 if tile.planes else outer
    last = (rows - 1) // (tile.edge_rows if edge else tile.rows)
    out = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    Launch(last_offset, out.get_device(), 1, (last, *geometry, tile, edge))(out)
    assert out.item() == outer * channels * inner - 1


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_full_gpu_gives_the_same_right_bits_on_any_stream(layout):
    x, residual, dy = (
        layout(torch.randn(4, 256, 65, 65, device=DEVICE).bfloat16()) for _ in range(3)
    )
    layer = make_layer(256, device=DEVICE, track_running_stats=False)
    with torch.no_grad():
        layer.weight[::9] = 0
    first = assert_matches(layer, x, residual, dy)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(10):
            torch.testing.assert_close(run(layer, x, residual, dy), first, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu():
    assert_matches(make_layer(8, device="cuda:1"), torch.randn(4, 8, 9, 9, device="cuda:1"))
    assert torch.cuda.current_device() == 0
