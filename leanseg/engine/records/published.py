"""Loads the paper's Vistas model. Its file holds only tensors, so the rest is stated here.

Its authors enlarge the mask and leanseg enlarges the logits, so edges can differ by a pixel or two.
"""

import sys
from pathlib import Path

from leanseg.data.official.vistas import CLASSES, COLOURS, MEAN, STD
from leanseg.engine.records import weights
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from leanseg.models.weights.files import is_torch_file, read_state_dict
from leanseg.models.weights.foreign import AUTHORS_VISTAS_MD5, State, md5_of, translate
from leanseg.wording import printable

_COUNTER = "num_batches_tracked"
VISTAS = ModelInfo(
    ModelSpec(
        head="deeplab_mapillary",
        backbone="wide_resnet38",
        classes=len(CLASSES),
        output_stride=8,
        activation="leaky_relu",
        activation_param=0.01,
        head_channels=256,
        pooling_size=84,
    ),
    CLASSES,
    COLOURS,
    MEAN,
    STD,
    crop=(672, 672),  # what the pooling window covers; the training crop is unconfirmed
    precision="fp32",
)


def load_published(path: Path) -> tuple[Model, ModelInfo] | None:
    """Loads the authors' Vistas model for prediction. None if the file is for `load_weights`."""
    if not is_torch_file(path):
        return None
    state = read_state_dict(path)
    if not _has_authors_layout(state):
        raise UserError(
            f"{path} is not a leanseg model, nor the Vistas model of mapillary/inplace_abn. "
            f"{weights.FIX} Other weights can start a run, through init= or model.pretrained=."
        )
    # Their script runs every such file through in-place layers, whether or not it counts batches.
    imported = translate({k: v for k, v in state.items() if not k.endswith(_COUNTER)}, path)
    model = build_model(VISTAS.spec, norm="standard")
    own = model.state_dict()
    given = {key: value for key, value in own.items() if key.endswith(_COUNTER)} | imported.state
    if fault := weights.first_difference(given, own):
        raise UserError(
            f"{path} has the layout of the authors' Vistas model, but is another network: {fault}. "
            f"Give their file (md5 {AUTHORS_VISTAS_MD5}), or fine-tune this one with init=."
        )
    model.load_state_dict(given)
    print(printable(f"Model: the authors' WideResNet-38 for Vistas ({imported.origin})"))
    _warn_unless_published(path)
    return model.eval(), VISTAS


def trained_as(path: Path) -> ModelInfo | None:
    """The classes and normalisation of a leanseg model or the authors' Vistas model, or None."""
    path = path.expanduser()
    if weights.is_leanseg_model(path):
        return weights.read_info(path)
    if not (is_torch_file(path) and _has_authors_layout(read_state_dict(path))):
        return None
    _warn_unless_published(path)
    return VISTAS


def _has_authors_layout(state: State) -> bool:
    return "body.mod1.conv1.weight" in state and "cls.weight" in state


def _warn_unless_published(path: Path) -> None:
    if md5_of(path) != AUTHORS_VISTAS_MD5:
        warning = (
            f"warning: {path} is not the file that the authors published (md5 "
            f"{AUTHORS_VISTAS_MD5}). It is taken to have the same classes, in the same order, and "
            "the same normalisation. If it was trained with others, its labels are wrong."
        )
        print(printable(warning), file=sys.stderr)
