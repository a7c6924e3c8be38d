import copy

import numpy as np
import PIL.Image
import pytest
import torch

from leanseg.data.official.cityscapes import open_cityscapes, to_label_ids
from leanseg.engine.inference.metrics import Confusion
from leanseg.errors import UserError
from tests.data.sources import save, save_cityscapes

EVERY_ID = np.arange(34).reshape(2, 17)


@pytest.fixture
def root(tmp_path):
    for split in ("train", "val"):
        save_cityscapes(tmp_path, split, "ulm_000000_000019", EVERY_ID)
    return tmp_path


def test_ids_names_and_colours_are_the_official_ones(root):
    labels = pytest.importorskip("cityscapesscripts.helpers.labels").labels
    data_set = open_cityscapes(root)
    assert data_set.train.load(0)[1].ravel().tolist() == [label.trainId for label in labels[:34]]
    scored = [label for label in labels if not label.ignoreInEval]
    assert data_set.classes == tuple(label.name for label in scored)
    assert data_set.colours == tuple(label.color for label in scored)
    assert to_label_ids(np.arange(19, dtype=np.uint8)).tolist() == [label.id for label in scored]


def test_miou_equals_cityscapes_scripts(tmp_path):
    official = pytest.importorskip("cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling")
    rng = np.random.default_rng(0)
    # Class 18 is nowhere, 17 is only predicted, and 16 is predicted only on ignored pixels.
    truths = [
        str(save_cityscapes(tmp_path, "val", f"ulm_{i}", rng.integers(0, 31, (20 + 30 * i, 40))))
        for i in range(3)
    ]
    save_cityscapes(tmp_path, "train", "ulm_9", EVERY_ID)
    val, confusion, predictions = open_cityscapes(tmp_path).val, Confusion(19), []
    for index, right in enumerate((0.9, 0.2, 0.6)):
        mask = val.load_mask(index)
        noise = rng.choice([*range(16), 17], mask.shape)
        guess = np.where(rng.random(mask.shape) < right, mask, noise).astype(np.uint8)
        guess[mask == 255] = 16
        confusion.add(torch.tensor(guess), torch.tensor(mask))
        predictions.append(str(tmp_path / f"{index}.png"))
        save(tmp_path / f"{index}.png", to_label_ids(guess))

    settings = copy.copy(official.args)
    settings.evalInstLevelScore, settings.quiet = False, True
    settings.exportFile = str(tmp_path / "scores.json")
    scores = official.evaluateImgLists(predictions, truths, settings)
    assert confusion.miou() == pytest.approx(scores["averageScoreClasses"], abs=1e-12)
    theirs = [scores["classScores"][name] for name in open_cityscapes(tmp_path).classes]
    ours = [np.nan if iou is None else iou for iou in confusion.class_iou()]
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
    assert np.isnan(theirs).tolist()[16:] == [True, False, True]


def test_coarse_labels_add_to_the_training_split(root):
    with pytest.raises(UserError, match=r"gtCoarse\.zip"):
        open_cityscapes(root, coarse=True)
    save_cityscapes(root, "train_extra", "bad_1", [[26]], labels="gtCoarse")
    assert len(open_cityscapes(root).train) == 1
    data_set = open_cityscapes(root, coarse=True)
    assert (len(data_set.train), len(data_set.val)) == (2, 1)
    assert data_set.classes[data_set.train.load_mask(1).item()] == "car"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: save(path, EVERY_ID + 1), "the value 34"),
        (lambda path: save(path, EVERY_ID.T), "is 17×2, but its mask .* is 2×17"),
        (lambda path: save(path, np.zeros((2, 17, 3))), "one 8-bit band"),
        (lambda path: PIL.Image.new("I;16", (17, 2), 263).save(path), "one 8-bit band"),
        (lambda path: path.write_bytes(path.read_bytes()[:45]), "cut off"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_bad_mask_is_named_and_changes_the_fingerprint(root, damage, message):
    path = save_cityscapes(root, "train", "zz_1", EVERY_ID)
    before = open_cityscapes(root).train.fingerprint(1)
    damage(path)
    train = open_cityscapes(root).train
    assert train.fingerprint(1) != before
    with pytest.raises(UserError, match=message) as refusal:
        train.load(1)
    assert path.name in str(refusal.value)
