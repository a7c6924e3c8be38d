import os
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from leanseg.engine.records.weights import load_weights, read_info, save_weights
from leanseg.errors import UserError
from leanseg.models.build import NORMS, build_model
from tests.engine.toy import INFO, Toy

FIRST_VERSION = Path(__file__).parents[1] / "formats" / "model-v1.safetensors"


def test_a_saved_model_loads_under_every_norm(tmp_path):
    model, images = build_model(INFO.spec), torch.randn(2, 3, 32, 32)
    model(images)  # moves the running statistics
    save_weights(tmp_path / "model.safetensors", model, INFO)
    for norm in NORMS:
        loaded, info = load_weights(tmp_path, norm=norm)
        assert info == INFO
        torch.testing.assert_close(loaded(images).main, model.eval()(images).main)


@pytest.mark.parametrize(
    ("version", "settings"),
    [
        (1, {"levels": (max(INFO.mean), 180)}),
        (
            2,
            {
                "bands": (4, 1, 2),
                "longer_side": 64,
                "antialias": True,
                "levels": (max(INFO.mean), 180),
            },
        ),
        (3, {"image_scale": 0.5, "levels": (90, 400), "deep": True, "no_data": -9999}),
    ],
)
def test_the_metadata_of_each_format_version_reads(version, settings):
    info = read_info(FIRST_VERSION.with_name(f"model-v{version}.safetensors"))
    assert info == replace(INFO, **settings)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": "4"}, "Upgrade leanseg"),
        ({"format": "pt"}, "not a leanseg model"),
        ({"spec": '{"classes": 3, "_target_": "os.system"}'}, "damaged"),
        ({"classes": '["a"]'}, "damaged"),
        ({"bands": "[1, 2]"}, "damaged"),
        ({"bands": "[0, 1, 2]"}, "damaged"),
        ({"longer_side": "-5"}, "damaged"),
        ({"mean": "[1"}, "damaged"),
        ({}, "do not fit"),
    ],
)
def test_files_that_are_not_ours_are_refused(tmp_path, change, words):
    with safetensors.safe_open(FIRST_VERSION, "pt") as file:
        metadata = file.metadata() | change
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "other", metadata)
    with pytest.raises(UserError, match=words):
        load_weights(tmp_path / "other")


def test_a_cut_off_file_and_a_pickle_are_refused(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_weights(tmp_path / "cut", Toy(), INFO)
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-10])
    torch.save(Code(), tmp_path / "pickle")
    for name in ("cut", "pickle"):
        with pytest.raises(UserError, match="cut off, or is no safetensors file"):
            load_weights(tmp_path / name)
    assert not (tmp_path / "ran").exists()
