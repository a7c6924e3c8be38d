"""Compiles what real launches would run, for each architecture, and reads the machine code."""

import itertools

import pytest

pytest.importorskip("triton")

from tests.ops.triton_mock_gpu import in_subprocess

ARCHITECTURES = [75, 80, 86, 90, 100, 120]
DTYPES = ["float64", "float32", "bfloat16", "float16"]
WIDE, NARROW, ODD_PLANES = [8 * 97 * 97, 256, 1], [8 * 192 * 192, 64, 1], [8, 256, 97 * 97]


def case(geometry, dtype, residual=False, **options):
    return {"geometry": geometry, "dtype": dtype, "residual": residual, **options}


# Between them: every dtype in both layouts, with and without a residual, ELU, and inversion.
QUICK = {
    75: [case(NARROW, "float16"), case(ODD_PLANES, "float16", True)],
    80: [case(WIDE, "float32", True), case(ODD_PLANES, "float32")],
    86: [case(WIDE, "float64"), case(ODD_PLANES, "float64", True)],
    90: [case(WIDE, "bfloat16", check_schedule=True), case(ODD_PLANES, "bfloat16")],
    100: [case(WIDE, "bfloat16", True), case(WIDE, "bfloat16", name="leaky_relu", inverts=True)],
    120: [case(WIDE, "bfloat16", True, name="elu"), case(ODD_PLANES, "float32", name="elu")],
}


def check(results):
    for result in results:
        about = f"sm_{result['architecture']} {result['kernel']} {result['case']}"
        assert (result["stack"], result["local"]) == (0, 0), f"spills: {about}"
        assert result["atomics"] == 0, about
        if result["kernel"] in ("channel_table", "merge_sums"):
            continue
        assert not result["waits"], f"loads are not in flight together: {about}"
        residual, elu = result["case"]["residual"], result["case"].get("name") == "elu"
        reads = {"statistics": 1, "apply": 1 + residual}.get(result["kernel"], 2 + residual)
        depth = (4 if reads == 1 else 2) // (1 + elu)
        assert result["reg"] <= (168 if reads == 3 else 128), f"too few programs an SM: {about}"
        writes = {"apply": 1, "input_gradient": 1 + residual}.get(result["kernel"], 0)
        # A tile is `depth` vectors a thread, so these cover all of it, in every tensor.
        assert result["accesses"].get("ld128", 0) >= reads * depth, about
        assert result["accesses"].get("st128", 0) >= writes * depth, about


@pytest.fixture(scope="module")
def quick_results():
    return in_subprocess("compile", list(QUICK), list(QUICK.values()))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.long
def test_128_bit_accesses_and_no_spills(quick_results, architecture):
    results = [result for result in quick_results if result["architecture"] == architecture]
    assert len(results) == 6 * len(QUICK[architecture])
    check(results)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_whole_matrix(architecture, dtype):
    ways = [{}, {"residual": True}, {"inverts": True}]
    choices = itertools.product([WIDE, NARROW, ODD_PLANES], ways, ["leaky_relu", "elu"])
    cases = [case(geometry, dtype, name=name, **way) for geometry, way, name in choices]
    check(in_subprocess("compile", [architecture], [cases]))


def test_amd_cards_with_their_wide_warps():
    targets = ["gfx90a", "gfx942"]
    cases = [case(ODD_PLANES, "float16"), case(WIDE, "bfloat16", True)]
    results = in_subprocess("amd", targets, cases)
    assert [each["target"] for each in results] == [name for name in targets for _ in range(10)]
    threads = {"channel_table": 256, "merge_sums": 256, "loss_kernel": 64}
    for result in results:
        assert result["threads"] == threads.get(result["kernel"], 128), result
        assert result["spills"] == result["atomics"] == 0, result
        assert result["wide_loads"] or result["kernel"] in threads, result
