import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.ops import InPlaceABN
from scripts import random_networks
from scripts.network_generator import Case, generate
from scripts.random_networks import EQUAL, ILL_CONDITIONED, LOUD, SILENT, compare, describe
from tests.ops.conversion.checks import CHANNELS, Net, basic

SEEDS_A_TEST = 75
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.mark.parametrize("first", range(0, 300, SEEDS_A_TEST))
def test_converted_networks_equal_stock(first):
    results = []
    for seed in range(first, first + SEEDS_A_TEST):
        case = generate(seed)
        results.append(result := compare(case, recompute=random_networks.recompute_for(seed)))
        assert result.verdict in (EQUAL, ILL_CONDITIONED), describe(seed, case, result)
    # Agreement would mean little if most were excused, or had nothing converted.
    assert (
        sum(each.verdict == EQUAL and bool(each.converted) for each in results) > SEEDS_A_TEST / 3
    )


def test_a_seed_gives_one_network_whatever_torchs_generator_holds():
    first = generate(1)
    torch.manual_seed(1)
    second = generate(1)
    assert str(first) == str(second) != str(generate(2))
    torch.testing.assert_close(first.images, second.images, rtol=0, atol=0)
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0
    )


def case_of(code, dtype):
    network = Net(lambda m, x: (code(m, x),))
    nn.init.zeros_(network.b.bias)
    network.bn.bias.data.fill_(-1)  # most pixels are zeroed in every channel
    return Case(network, torch.randn(2, CHANNELS, 8, 8), "noisy", dtype, False, True, False)


def leak(model):
    model.bn, model.relu = InPlaceABN(CHANNELS, activation="relu"), nn.Identity()
    model.bn.bias.data.fill_(-1)
    return model.to(model.a.weight.dtype)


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
    ],
    ids=["output", "mask", "relu", "unpool"],
)
def test_tiny_negatives_that_matter_are_caught(code, sign, dtype):
    result = compare(case_of(code, dtype), leak)
    assert result.verdict == SILENT
    assert sign in result.details


@both_dtypes
def test_tiny_negatives_that_a_bias_absorbs_are_equal(dtype):
    assert compare(case_of(lambda m, x: m.c(basic(m, x)), dtype), leak).verdict == EQUAL


@both_dtypes
def test_a_small_wrong_gradient_does_not_hide_behind_large_ones(dtype):
    def spoil(model):
        model.c.weight.register_hook(lambda gradient: gradient * 1.01)
        return model

    result = compare(case_of(lambda m, x: m.a(x) + 1e-4 * m.c(x), dtype), spoil)
    assert result.verdict == SILENT
    assert result.details.startswith("c.weight.grad is off")


def test_wrong_running_statistics_are_caught():
    def spoil(model):
        model.bn.momentum = 0.11
        return model

    assert "bn.running_var is off" in compare(case_of(basic, torch.float32), spoil).details


def test_a_sign_that_rounding_decides_is_excused():
    case = case_of(basic, torch.float32)
    case.network.bn.bias.data.zero_()
    flat = replace(case, images=torch.full((3, CHANNELS, 7, 5), 0.3))
    assert compare(flat, copy.deepcopy).verdict == ILL_CONDITIONED


def test_a_noisy_channel_does_not_excuse_tiny_negatives_in_another():
    def code(m, x):
        noisy = m.bn2(torch.full_like(x, 0.3)).relu()
        return torch.cat([m.c(noisy.sign()), basic(m, x)], 1)

    case = case_of(code, torch.float32)
    assert compare(case, copy.deepcopy).verdict == ILL_CONDITIONED
    assert "of stock's zeros" in compare(case, leak).details


def test_an_error_is_loud():
    assert compare(generate(0), lambda model: model.no_such_part).verdict == LOUD


@pytest.mark.parametrize(("verdict", "status"), [(ILL_CONDITIONED, 0), (SILENT, 1), (LOUD, 1)])
def test_the_script_lists_what_differs(monkeypatch, capsys, verdict, status):
    monkeypatch.setattr(
        random_networks, "compare", lambda _, recompute: random_networks.Result(verdict)
    )
    assert random_networks.main(["--first", "7", "--count", "2"]) == status
    printed = capsys.readouterr().out
    assert f"2  {verdict}" in printed
    assert (str(generate(8)) in printed) == bool(status)
