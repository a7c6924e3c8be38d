"""Converted SyncBatchNorms on two ranks, against plain BatchNorm on the whole batch."""

import torch
import torch.distributed as dist
from torch import nn

from leanseg.ops import convert
from tests.forks import on_ranks


def network(first, *second):
    torch.manual_seed(0)
    convs = [nn.Conv2d(4, 4, 1) for _ in range(3)]
    return nn.Sequential(convs[0], first, nn.ELU(), convs[1], *second, convs[2]).double()


def one_rank(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    stock = network(nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.ReLU())
    converted = convert(network(nn.SyncBatchNorm(4), nn.SyncBatchNorm(4), nn.ReLU()))
    if rank:  # the ranks need not keep the same tensors
        stored = []
        converted[2].register_forward_hook(lambda *call: stored.append(call[2]))
    share = slice(0, 1) if rank else slice(1, 3)
    for _ in range(2):
        x = torch.randn(3, 4, 2, 2, dtype=torch.float64, requires_grad=True)
        own = x.detach()[share].requires_grad_()
        stock(x).square().sum().backward()
        converted(own).square().sum().backward()
        torch.testing.assert_close(own.grad, x.grad[share])
        torch.testing.assert_close(list(converted.buffers()), list(stock.buffers()))
    dist.destroy_process_group()


def test_sync_batch_norm_stays_synchronised(tmp_path):
    on_ranks(one_rank, (tmp_path / "store").as_uri())
