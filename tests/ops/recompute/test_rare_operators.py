"""Operators and inputs that a repeat could get wrong, or hold too much of."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.memory import PeakMemory
from leanseg.ops import ABN, InPlaceABN, convert, recomputing
from tests.ops.conversion.checks import (
    WIDTH,
    agree,
    backward,
    blocks,
    every_setting,
    forward_in,
    same_as_stock,
    sized,
)


@every_setting
def test_a_recurrent_layer(setting):
    stock = nn.LSTM(8, 8)
    ours = copy.deepcopy(stock)

    def use(_, forward):
        backward(y := forward(torch.randn(4, 6, 8))[0])
        return y

    agree(stock, ours, use, forward_in(setting, ours))


class SquareOverItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return ctx.saved_tensors[0].data.mul_(dy).mul_(2)


@every_setting
def test_a_function_that_writes_its_gradient_over_what_it_saved(setting):
    def code(m, x):
        x = m.spare(x)
        return (x + 1).sin() + SquareOverItsInput.apply(x)

    same_as_stock(blocks(code), setting)


@every_setting
def test_two_passes_through_an_embedding_that_rescales_its_weight(setting):
    def use(_, forward):
        backward(outputs := [forward(torch.randint(9, (2, 5))) for _ in range(2)])
        return outputs

    model = nn.Sequential(nn.Embedding(9, 6, max_norm=1), nn.GELU(), nn.Linear(6, 6))
    same_as_stock(model, setting, use)


@pytest.mark.parametrize("first", [nn.Identity(), nn.Hardtanh(), nn.Dropout(0.1)])
def test_a_batch_that_is_a_slice_of_a_data_set_still_saves(first):
    data = torch.randn(2000, WIDTH, 16, 16, requires_grad=False)
    stock = nn.Sequential(first, *blocks(depth=6))
    peaks = []
    for model in (stock, convert(copy.deepcopy(stock))):
        model(data[:4]).sum().backward()
        with PeakMemory(data.device) as memory:
            model(data[4:8]).sum().backward()
        peaks.append(memory.added_bytes)
    assert peaks[1] < 0.75 * peaks[0]


def test_dropout_repeats_its_own_mask_while_another_thread_draws():
    done = threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(64)

    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(20):
            x = torch.ones(4096, requires_grad=True)
            with recomputing(nn.Identity(), "max"):  # a first pass, which keeps nothing
                y = F.dropout(x, 0.5)
            y.sum().backward()
            assert torch.equal(x.grad, y)
    finally:
        done.set()
        thread.join()


def test_sizes_that_keep_changing():
    stock = blocks().double()
    ours = convert(copy.deepcopy(stock))
    for side in range(6, 20):
        agree(stock, ours, sized(side=side))


def test_a_residual_that_is_a_view_may_be_changed_after_a_hand_placed_layer():
    gradients = []
    for kind in (ABN, InPlaceABN):
        torch.manual_seed(0)
        first, last = (kind(WIDTH, activation="relu") for _ in range(2))
        x = torch.randn(2, WIDTH, 5, 5, requires_grad=True)
        residual = (x * 2).transpose(2, 3)
        y = first(x * 3, residual)
        residual.relu_()
        backward(last(nn.Conv2d(WIDTH, WIDTH, 3, padding=1)(y)))
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
