"""A sample of the random networks, and checks that their judge finds what it should."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from scripts.correctness import random_networks
from scripts.correctness.network_generator import BETWEEN_PASSES, Case, Part, generate
from scripts.correctness.random_networks import (
    EQUAL,
    ILL_CONDITIONED,
    LOUD,
    SILENT,
    STOCK,
    Setting,
    compare,
    describe,
    setting_for,
)
from tests.ops.conversion.checks import WIDTH, conv

SEEDS_A_TEST = 75
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.mark.parametrize("first", range(0, 300, SEEDS_A_TEST))
def test_random_networks_equal_stock(first):
    verdicts = []
    for seed in range(first, first + SEEDS_A_TEST):
        result = compare(case := generate(seed), setting_for(seed))
        assert result.verdict not in (LOUD, SILENT), describe(seed, case, result)
        verdicts.append(result.verdict)
    assert verdicts.count(EQUAL) > 0.75 * SEEDS_A_TEST  # or too many were excused


def test_a_seed_gives_one_network_whatever_torchs_generator_holds():
    first = generate(1)
    torch.manual_seed(1)
    second = generate(1)
    assert str(first) == str(second) != str(generate(2))
    torch.testing.assert_close(first.images, second.images, rtol=0, atol=0)
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0
    )


def case_of(code, dtype=torch.float32):
    network = Part()
    network.code = lambda m, x: (code(m, x),)
    network.a, network.b, network.c, network.relu = conv(), conv(), conv(), nn.ReLU()
    network.bn, network.bn2 = nn.BatchNorm2d(WIDTH), nn.BatchNorm2d(WIDTH)
    nn.init.zeros_(network.b.bias)
    network.bn.bias.data.fill_(-1)  # most pixels are zeroed in every channel
    return Case(network, [torch.randn(2, WIDTH, 8, 8)] * 2, "noisy", dtype)


def basic(m, x):
    return m.b(m.relu(m.bn(m.a(x))))


LEAKING = Setting(change=lambda model: setattr(model, "relu", nn.LeakyReLU(2.0**-60)))


def unpool(x):
    indices = F.max_pool2d(x, 2, return_indices=True)[1]
    return F.max_unpool2d(F.avg_pool2d(x, 2) + 1, indices, 2)


@both_dtypes
@pytest.mark.parametrize(
    ("code", "sign"),
    [
        (basic, "of stock's zeros"),
        (lambda m, x: m.c(x * (basic(m, x) == 0)), "output 0 is off"),
        (lambda m, x: m.c(basic(m, x).relu()), "b.bias.grad is off"),
        (lambda m, x: m.c(unpool(m.relu(m.bn(m.a(x))))), "output 0 is off"),
        (lambda m, x: m.c(m.relu(m.bn(m.a(x)) - 20)), "c.weight.grad is off"),
    ],
    ids=["output", "mask", "relu", "unpool", "dead layer"],
)
def test_tiny_negatives_in_place_of_zeros_are_caught(code, sign, dtype):
    result = compare(case_of(code, dtype), LEAKING)
    assert result.verdict == SILENT
    assert sign in result.details


@both_dtypes
def test_a_small_wrong_gradient_does_not_hide_behind_large_ones(dtype):
    spoilt = Setting(change=lambda model: model.c.weight.register_hook(lambda dw: dw * 1.01))
    result = compare(case_of(lambda m, x: m.a(x) + 1e-4 * m.c(x), dtype), spoilt)
    assert result.verdict == SILENT
    assert result.details.startswith("pass 1: c.weight.grad is off")


def test_wrong_running_statistics_in_the_second_pass_are_caught():
    def spoil(model):
        model.changes.append((BETWEEN_PASSES, "self.bn.momentum = 0.11"))

    details = compare(case_of(basic), Setting(change=spoil)).details
    assert "pass 2: bn.running_var is off" in details and "pass 1" not in details


def test_a_sign_that_rounding_decides_is_excused():
    case = case_of(basic)
    case.network.bn.bias.data.zero_()
    flat = replace(case, images=[torch.full((3, WIDTH, 7, 5), 0.3)])
    assert compare(flat, STOCK).verdict == ILL_CONDITIONED


def test_a_noisy_channel_does_not_excuse_a_fault_in_another():
    def code(m, x):
        noisy = m.bn2(torch.full_like(x, 0.3)).relu()
        return torch.cat([m.c(noisy.sign()), basic(m, x)], 1)

    case = case_of(code)
    assert compare(case, STOCK).verdict == ILL_CONDITIONED
    assert "of stock's zeros" in compare(case, LEAKING).details


def test_an_error_is_loud():
    assert compare(generate(0), Setting(change=lambda model: model.no_such_part)).verdict == LOUD


@pytest.mark.parametrize(("verdict", "status"), [(ILL_CONDITIONED, 0), (SILENT, 1), (LOUD, 1)])
def test_the_script_lists_what_differs(monkeypatch, capsys, verdict, status):
    monkeypatch.setattr(random_networks, "compare", lambda *_: random_networks.Result(verdict))
    assert random_networks.main(["--first", "7", "--count", "2"]) == status
    printed = capsys.readouterr().out
    assert f"2  {verdict}" in printed
    assert (str(generate(8)) in printed) == bool(status)
