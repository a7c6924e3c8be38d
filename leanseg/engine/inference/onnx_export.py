"""A model as one ONNX file, from raw pixels to labels, and the proof that it computes the same."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg import __version__
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError

Size = tuple[int, int, int]  # batch, height, width
OPSET = 18
TRACED = (2, 96, 128)
CHECKED = ((1, 160, 224), (3, 75, 53), (1, 9, 12))  # unlike the traced size, and unlike each other
CHECKED_EXTERNAL = ((1, 160, 224), (3, 139, 101), (1, 290, 96))  # some take nothing tiny
TOLERANCE = 1e-3  # of the largest logit


class Deployed(nn.Module):
    """N × bands × H × W pixel values, as they are in the file -> logits and labels of that size."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.model, self.bands, self.longer_side = model, info.bands, info.longer_side
        self.image_scale = info.image_scale
        self.register_buffer("mean", torch.tensor(info.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(info.std).view(-1, 1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = image
        if self.bands:
            pixels = pixels.index_select(1, torch.tensor([band - 1 for band in self.bands]))
        if self.longer_side:
            size = _fitted_size(image.shape[2], image.shape[3], self.longer_side)
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        if self.image_scale:  # `scaled_size`, for traced sizes
            sides = (
                (side * round(1000 * self.image_scale) + 500) // 1000 for side in pixels.shape[2:]
            )
            size = [torch.sym_max(1, side) for side in sides]
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        logits = self.model((pixels - self.mean) / self.std).main
        logits = F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=False)
        return logits, logits.argmax(1)

    def example(self, batch: int, height: int, width: int) -> Tensor:
        """Blotches with grain, in the range of the training images."""
        generator = torch.Generator().manual_seed(0)
        coarse = torch.randn(batch, len(self.mean), 6, 6, generator=generator)
        grain = torch.randn(batch, len(self.mean), height, width, generator=generator)
        image = (F.interpolate(coarse, (height, width)) + grain / 4) * self.std + self.mean
        if not self.bands:
            return image
        # One band to spare, since tracing would fix an axis of length 1.
        whole = image.new_zeros(batch, max(self.bands) + 1, height, width)
        return whole.index_copy(1, torch.tensor(self.bands) - 1, image)


def _fitted_size(height: int, width: int, longer_side: int) -> list[Any]:
    """`fitted_size`, for traced sizes."""
    longer = torch.sym_max(height, width)
    sides = ((2 * side * longer_side + longer) // (2 * longer) for side in (height, width))
    return [torch.sym_max(1, side) for side in sides]


def require_packages() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(
            f"ONNX export needs {', '.join(missing)}: run pip install onnx onnxruntime onnxscript. "
            "Or add export.onnx=false, for the state dict alone."
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes on its own internals are of no use here: the check decides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def to_onnx(deployed: Deployed, info: ModelInfo, only: Size | None = None) -> bytes:
    """For any batch, height and width, or for the one size given."""
    axes = {} if only else {0: "batch", 2: "height", 3: "width"}
    axes |= {1: "bands"} if info.bands else {}
    with _quiet():
        program = torch.onnx.export(
            deployed,
            (deployed.example(*only or TRACED),),
            input_names=["image"],
            output_names=["logits", "labels"],
            dynamic_shapes=(axes,) if axes else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    proto.producer_name, proto.producer_version = "leanseg", __version__
    proto.doc_string = "Give pixel values as they are in the file: normalisation is in the graph."
    for key in ("classes", "colours", "mean", "std", "crop", "bands", "longer_side", "image_scale"):
        proto.metadata_props.add(key=key, value=json.dumps(getattr(info, key)))
    return bytes(proto.SerializeToString())


@torch.no_grad()
def largest_error(content: bytes, deployed: Deployed, sizes: Sequence[Size] = CHECKED) -> float:
    """Between onnxruntime's logits and PyTorch's, relative to the largest. Raises if too big."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    errors = []
    for size in sizes:
        # Scaled to the longer side, a batch could be far larger than anything in training.
        image = deployed.example(1 if deployed.longer_side else size[0], *size[1:])
        wanted = deployed(image)[0].numpy()
        if not np.isfinite(wanted).all():
            raise UserError("The model's output is not finite, so its weights are damaged.")
        logits, labels = session.run(None, {"image": image.numpy()})
        error = np.inf
        if logits.shape == wanted.shape and np.array_equal(labels, logits.argmax(1)):
            error = np.abs(logits - wanted).max() / (np.abs(wanted).max() or 1)
        if not error <= TOLERANCE:
            raise UserError(
                f"The ONNX model was not written: on {size[1]}×{size[2]} pixels, onnxruntime's "
                f"result differs from PyTorch's by {error:.1e}, where {TOLERANCE} is allowed. "
                "Upgrade onnx, onnxscript and onnxruntime."
            )
        errors.append(float(error))
    return max(errors)


def checked_onnx(deployed: Deployed, info: ModelInfo) -> tuple[bytes, float, Sequence[Size]]:
    """The file, its largest error, and the sizes checked: one, if it takes no other."""
    if not getattr(deployed.model, "is_external", False):
        content = to_onnx(deployed, info)
        return content, largest_error(content, deployed), CHECKED
    crop = 1, *info.crop
    for only, sizes in ((None, CHECKED_EXTERNAL), (crop, (crop,))):
        try:  # code that computes with its sizes in Python can be traced at one size only
            with redirect_stderr(io.StringIO()):
                content = to_onnx(deployed, info, only)
            return content, largest_error(content, deployed, sizes), sizes
        except Exception as error:  # of the exporter, of onnxruntime, or of the check
            cause = " ".join(str(error.__cause__ or error).split())[:300]
    raise UserError(
        f"This network cannot be exported to ONNX ({cause}). Add export.onnx=false for the state "
        "dict alone."
    )
