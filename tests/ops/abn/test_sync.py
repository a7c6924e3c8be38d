"""The synchronised layers against one BatchNorm over the joint batch."""

import copy
import importlib.util
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg import ops
from leanseg.ops import ABN, ABNSync, InPlaceABN, InPlaceABNSync, recomputing
from leanseg.ops.abn.backends import backend_name
from leanseg.ops.abn.function import activated_norm, norm_arguments
from leanseg.ops.runtime.torch_private import SyncBatchNormFunction
from tests.forks import on_ranks
from tests.ops.reference import (
    LEAKY,
    assert_matches,
    channels_last,
    error,
    expected_from,
    make_layer,
    run,
)
from tests.ops.test_mapillary import Functional

# Each rank's images, and their side.
SPLITS = [((3, 3), 4), ((1, 5), 4), ((0, 4), 4), ((3, 0), 3), ((1, 1), 1)]


def check_split(rank, kind, sizes, side, activation):
    torch.manual_seed(sum(sizes))
    layer = make_layer(5, activation, dtype=torch.float64, kind=kind, momentum=None)
    nn.init.zeros_(layer.weight[:1])
    joint = [channels_last(torch.randn(sum(sizes), 5, side, side).double()) for _ in range(3)]
    expected = expected_from(layer, *joint)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        found = run(layer, *[tensor.split(sizes)[rank] for tensor in joint])
    assert gather.call_count == reduce.call_count == 1
    for name, value in found.items():
        wanted = expected[name].split(sizes)[rank] if value.dim() == 4 else expected[name]
        if name in ("weight", "bias"):
            dist.all_reduce(value)
        assert error(value, wanted) < 1e-8, (kind, sizes, name)


def check_each_rank_its_own_way(rank):
    torch.manual_seed(0)
    layer = make_layer(5, LEAKY, dtype=torch.float64)
    x, dy = torch.randn(2, 4, 5, 3, 3, dtype=torch.float64).unbind()
    expected = expected_from(layer, x, None, dy)["dx"].chunk(2)[rank]
    own = x.chunk(2)[rank].clone().requires_grad_()
    norm = norm_arguments(own, None, None, layer.weight, layer.bias, True)
    with recomputing(layer, "lean" if rank else "none"):  # the engine keeps the input
        y = activated_norm(own, None, norm, *LEAKY, False, dist.group.WORLD)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(y.sum(), own, create_graph=True)
    y.backward(dy.chunk(2)[rank])
    assert error(own.grad, expected) < 1e-8


def check_checkpointing(rank):
    torch.manual_seed(0)
    layer = make_layer(5, kind=InPlaceABNSync, group=dist.new_group())
    x, dy = torch.randn(2, 4, 5, 3, 3).unbind()
    expected = expected_from(layer, x, None, dy)["dx"].chunk(2)[rank]
    own = x.chunk(2)[rank].clone().requires_grad_()
    checkpoint(copy.deepcopy(layer), own * 1, use_reentrant=False).backward(dy.chunk(2)[rank])
    assert error(own.grad, expected) < 1e-5


def check_covers(ranks, rank, layer, call=None):
    """This rank's statistics are those of `ranks`. A rank outside them has its own."""
    torch.manual_seed(1)
    ranks = ranks if rank in ranks else [rank]
    x, dy = torch.randn(2, 2, 3, 5, 4, dtype=torch.float64)
    expected = expected_from(layer, x[ranks].flatten(0, 1), None, dy[ranks].flatten(0, 1))
    found = run(call or layer, x[rank], None, dy[rank])
    for name in ("y", "dx"):
        assert error(found[name], expected[name].split(3)[ranks.index(rank)]) < 1e-8, (ranks, name)
    assert error(found["running_var"], expected["running_var"]) < 1e-8


def check_active_groups(rank):
    torch.manual_seed(0)
    layer = make_layer(5, dtype=torch.float64, kind=InPlaceABNSync)
    stock = nn.Sequential(nn.Conv1d(5, 5, 1), nn.SyncBatchNorm(5), nn.ReLU(), nn.Conv1d(5, 5, 1))
    others = nn.ModuleList([stock, ops.convert(copy.deepcopy(stock)), ops.revert(ABNSync(5))])
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        for ranks in ([1], [0, 1], [0], [1]):
            group = ops.active_group(rank in ranks)
            ops.set_active_group(nn.Sequential(layer, others), group)
            assert rank not in ranks or dist.get_process_group_ranks(group) == ranks
            check_covers(ranks, rank, layer)
            check_covers(ranks, rank, layer, Functional(layer, ops.inplace_abn_sync, group))
            assert all(n.process_group is group for n in (stock[1], others[1][1], others[2]))
    assert new_group.call_count == 2
    assert ops.active_group(False) is None
    layer.set_group(None)
    check_covers([0, 1], rank, layer)
    check_covers([0, 1], rank, layer, Functional(layer, ops.inplace_abn_sync))
    check_covers([rank], rank, layer, Functional(layer))


def check_convert_sync_batchnorm(rank):
    for kind in (ABN, InPlaceABN):
        torch.manual_seed(0)
        layer = make_layer(5, dtype=torch.float64, kind=kind)
        check_covers([0, 1], rank, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
    nn.parallel.DistributedDataParallel(layer)  # which refuses a SyncBatchNorm on a CPU


def work(rank, store, backends):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for backend, kind, (sizes, side) in itertools.product(
        backends, (InPlaceABNSync, ABNSync), SPLITS
    ):
        with mock.patch.dict("os.environ", LEANSEG_BACKEND=backend):
            check_split(rank, kind, sizes, side, ("elu", 1.0) if sizes[0] == 3 else ("relu", 0.0))
    for backend in backends:
        with mock.patch.dict("os.environ", LEANSEG_BACKEND=backend):
            check_each_rank_its_own_way(rank)
    check_checkpointing(rank)
    check_active_groups(rank)
    check_convert_sync_batchnorm(rank)
    dist.destroy_process_group()


def test_two_ranks_equal_one_batch_norm(tmp_path):
    backends = {"torch", backend_name("cpu")}
    if importlib.util.find_spec("triton") and not torch.cuda.is_available():
        backends.add("triton")
    on_ranks(work, tmp_path / "store", sorted(backends))


def test_alone_it_is_the_plain_layer():
    assert_matches(make_layer(5, kind=InPlaceABNSync), torch.randn(3, 5, 4))


def test_a_copy_of_a_compiled_layer_trains_its_own_weights():
    layer = make_layer(5, kind=InPlaceABNSync)
    layer.compile(backend="eager")
    twin = copy.deepcopy(layer)
    twin(torch.randn(3, 5, 4)).sum().backward()
    assert layer.weight.grad is None and twin.weight.grad is not None


def test_the_cuda_operator_gets_spare_float32_statistics():
    """Without running statistics, that operator refuses half-precision input."""
    layer, x = ABNSync(5, track_running_stats=False), torch.randn(3, 5, 4).bfloat16()
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(layer, "_group", return_value=object()),
        mock.patch.object(dist, "get_world_size", return_value=2),
        mock.patch.object(SyncBatchNormFunction, "apply", return_value=x) as operator,
    ):
        layer(x)
    for spare in operator.call_args.args[3:5]:
        assert (spare.dtype, spare.shape) == (torch.float32, (5,))
