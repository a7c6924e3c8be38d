"""Which tests `--quick` runs, and which cases of a product run without `--slow`."""

from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

TESTS = Path(__file__).parent
# Other files are not even imported, since that alone would take a good part of the minute.
QUICK = {
    "ops/abn/test_layer.py": ("",),
    "ops/loss/test_loss.py": ("test_dtypes", "test_any_ratio", "test_wrong_arguments"),
    "models/test_dead_channels.py": ("",),
    "data/io/test_masks.py": ("",),
    "data/custom/test_shapes.py": ("",),
    "data/custom/test_pairing.py": ("",),
    "data/sampling/test_window.py": ("",),
    "engine/records/test_weights.py": ("",),
    "engine/inference/test_metrics.py": ("",),
    "test_cli.py": ("test_a_mistake", "test_cfg_prints", "test_every_command"),
    "commands/test_train.py": ("test_the_summary", "test_a_longer_run"),
}  # each with the starts of its tests' names


def quick_names(path):
    return QUICK.get(path.relative_to(TESTS).as_posix(), ()) if path.is_relative_to(TESTS) else ()


def is_quick(item):
    return item.name.startswith(quick_names(item.path)) and not uses_triton(item)


def uses_triton(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"


def spare_cases(items):
    """The cases of `thinned(n)` tests that add no new combination of n parameters' values.

    Back ends other than Triton's interpreter are cheap, and keep their whole product.
    """
    tests = defaultdict(dict)
    for item in items:
        if mark := item.get_closest_marker("thinned"):
            values = item.callspec.params
            if uses_triton(item) or "backend" not in values:
                own = [(name, repr(values[name])) for name in values if name != "backend"]
                tests[item.function][item] = set(combinations(own, *mark.args))
    for cases in tests.values():
        missing, uses = set().union(*cases.values()), Counter()
        while missing:
            # Among equals, the one whose values have run least, so that no value gets all the rest.
            ranks = {
                i: (len(c & missing), -sum(map(uses.__getitem__, c))) for i, c in cases.items()
            }
            covered = cases.pop(max(ranks, key=ranks.get))
            missing -= covered
            uses.update(covered)
        yield from cases
