import numpy as np
import pytest
import torch
import torch.nn.functional as F

from leanseg.data.io.tiff_windows import blocks
from leanseg.engine.inference import scaled


@pytest.mark.parametrize("size", [(9, 13), (70, 101), (250, 333)])
def test_windows_are_those_of_the_whole_resized_image(monkeypatch, size):
    monkeypatch.setattr(scaled, "CHUNK_PIXELS", 900)
    image = np.random.default_rng(0).uniform(0, 255, (100, 140, 2)).astype(np.float32)
    planes = torch.from_numpy(image).double().permute(2, 0, 1)[None]
    whole = F.interpolate(planes, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
    for window in blocks(size, 40):
        np.testing.assert_allclose(scaled.Scaled(image, *size)[window], whole[window], atol=0.01)
