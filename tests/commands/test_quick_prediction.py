"""Batches, the second thread and low precision change no mask beyond rounding."""

import csv
import pickle

import numpy as np
import PIL.Image
import pytest
import torch

import leanseg
from leanseg.cli import main
from leanseg.engine.inference import trained
from tests.commands.test_trained import save_model

SIZES = [(40, 56)] * 3 + [(56, 40), (150, 130), (40, 56), (40, 56)]


def photos(folder):
    folder.mkdir()
    for number, size in enumerate(SIZES):
        coarse = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
        PIL.Image.fromarray(coarse).resize(size).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def uncertainties(out):
    with open(out / "measurements.csv", encoding="utf-8-sig") as file:
        return {row["image"]: float(row["uncertainty"]) for row in csv.DictReader(file)}


def test_each_image_of_a_folder_gets_what_it_would_alone(tmp_path, capsys):
    weights, paths = save_model(tmp_path), photos(tmp_path / "photos")
    paths.pop(1).write_bytes(b"damaged")
    words = "predict", f"weights={weights}", "predict.tile=96"
    assert main([*words, f"input={tmp_path / 'photos'}", f"out={tmp_path / 'all'}"]) == 2
    said = capsys.readouterr()
    assert "1.png" in said.err and "images a second" in said.out
    listed = leanseg.load(weights).predict(paths, tile=96)
    together = uncertainties(tmp_path / "all")
    for path, from_list in zip(paths, listed, strict=True):
        out = tmp_path / path.stem
        assert main([*words, f"input={path}", f"out={out}"]) == 0
        alone, mask = (np.array(PIL.Image.open(f / path.name)) for f in (out, tmp_path / "all"))
        assert (mask != alone).sum() <= 2 and (from_list != alone).sum() <= 2
        assert together[path.name] == pytest.approx(uncertainties(out)[path.name], abs=2e-4)


@pytest.mark.parametrize(
    ("trained_in", "asked", "is_exact"),
    [
        ("fp32", "auto", True),
        ("bf16", "fp32", True),
        ("bf16", "auto", False),
        (None, "auto", False),
    ],
)
def test_the_precision_follows_the_device_unless_float32_was_chosen(
    trained_in, asked, is_exact, tmp_path, monkeypatch
):
    monkeypatch.setattr(trained, "quickest_precision", lambda _: "bf16")
    model = leanseg.load(save_model(tmp_path, precision=trained_in), precision=asked)
    pixels = np.array(PIL.Image.open(photos(tmp_path / "photos")[0]))
    found = model.probabilities(pixels)
    x = torch.from_numpy((pixels - model.mean) / model.std).permute(2, 0, 1)[None]
    logits = model.network.double()(x).main.detach()
    expected = torch.nn.functional.interpolate(logits, x.shape[2:], mode="bilinear").softmax(1)
    error = np.abs(found - expected[0].numpy()).max()
    assert error < 0.02 and (error < 1e-5) == is_exact


def test_changes_to_the_network_count_and_a_used_model_can_be_pickled(tmp_path):
    model, path = leanseg.load(save_model(tmp_path)), photos(tmp_path / "photos")[0]
    first = model.probabilities(path)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).probabilities(path), first)
    network = model.network
    np.testing.assert_allclose(model.probabilities(path), first, atol=1e-5)
    network.head.decoder[1].bn.weight.data.zero_()
    assert np.ptp(model.probabilities(path), axis=(1, 2)).max() < 1e-6 < np.ptp(first[0])
