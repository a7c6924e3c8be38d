"""Exports a model as one ONNX file, from raw pixels to labels, and checks it against PyTorch."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.data.io.rasters import is_no_data
from leanseg.data.io.scaling import filter_weights, fitted_size, scaled_size
from leanseg.data.source import IGNORE
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.version import __version__

Size = tuple[int, int, int]  # batch, height, width
OPSET = 18
TRACED = (2, 96, 128)
CHECKED = ((1, 160, 224), (3, 75, 53), (1, 9, 12))  # unlike the traced size, and unlike each other
CHECKED_EXTERNAL = ((1, 160, 224), (3, 139, 101), (1, 290, 96))  # some take nothing tiny
METADATA = ("classes", "colours", "mean", "std", "crop", "bands", "longer_side", "image_scale")
TOLERANCE = 1e-3  # of the largest logit


class Deployed(nn.Module):
    """A model with its preprocessing: from N × bands × H × W raw values to logits and labels."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.model, self.info, self.bands = model, info, info.bands
        self.register_buffer("mean", torch.tensor(info.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(info.std).view(-1, 1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = image
        if self.bands:
            pixels = pixels.index_select(1, torch.tensor([band - 1 for band in self.bands]))
        pixels, absent = _filled(pixels, self.info)
        logits = self.model((_scaled(pixels, self.info) - self.mean) / self.std).main
        logits = F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=False)
        return logits, logits.argmax(1).masked_fill(absent, IGNORE)

    def example(self, batch: int, height: int, width: int) -> Tensor:
        """Makes a batch of blotches with grain, in the range of the training images."""
        generator = torch.Generator().manual_seed(0)
        coarse = torch.randn(batch, len(self.mean), 6, 6, generator=generator)
        grain = torch.randn(batch, len(self.mean), height, width, generator=generator)
        image = (F.interpolate(coarse, (height, width)) + grain / 4) * self.std + self.mean
        if not self.bands:
            return image
        # One band to spare, since tracing would fix an axis of length 1.
        whole = image.new_zeros(batch, max(self.bands) + 1, height, width)
        return whole.index_copy(1, torch.tensor(self.bands) - 1, image)


def _filled(pixels: Tensor, info: ModelInfo) -> tuple[Tensor, Tensor]:
    """Gives each missing value its band's mean, as the readers do, and marks the empty pixels.

    The no-data value of 8-bit images is not replaced, only marked.
    """
    marked = pixels.isnan()
    marked = marked if info.no_data is None else marked | is_no_data(pixels, info.no_data)
    missing = ~pixels.isfinite() | marked if info.deep else ~pixels.isfinite()
    known = pixels.masked_fill(missing, 0)
    # Row by row first, since a sum of millions of values in float32 would lose digits.
    sums, counts = (x.sum(3, True).sum(2, True) for x in (known, (~missing).float()))
    return torch.where(missing, sums / counts.clamp(min=1), pixels), marked.all(1)


def _scaled(pixels: Tensor, info: ModelInfo) -> Tensor:
    """Scales as `scaling.scaled` does, in operators that can be traced at any size."""
    if not (info.longer_side or info.image_scale):
        return pixels
    size = fitted_size(pixels.shape[2], pixels.shape[3], info.longer_side, torch.sym_max)
    size = scaled_size(*size, info.image_scale, torch.sym_max)
    if info.antialias or (info.image_scale or 0) >= 0.5:  # ONNX has an operator for these
        return F.interpolate(pixels, size, mode="bilinear", antialias=info.antialias)
    for new in size:
        old = pixels.shape[2]
        ratio = torch.full((1,), old, dtype=torch.float64) / new
        centres = (torch.arange(new)[:, None] + 0.5) * ratio - 0.5
        sources = (centres - ratio / 2).floor().long() + torch.arange(old // new + 3)
        weights = filter_weights(sources, centres, ratio, old, antialias=False).float()
        rows = pixels[:, :, sources.clamp(0, old - 1)]
        pixels = (rows * weights[..., None]).sum(3).mT
    return pixels


def require_packages() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(
            f"ONNX export needs {', '.join(missing)}: run pip install onnx onnxruntime onnxscript. "
            "Or add export.onnx=false, for the state dict alone."
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter's logs about its own internals. The check judges its result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@torch.no_grad()
def to_onnx(deployed: Deployed, info: ModelInfo, only: Size | None = None) -> bytes:
    """Traces the model for any batch, height and width, or for `only` one size."""
    axes = {} if only else {0: "batch", 2: "height", 3: "width"}
    axes |= {1: "bands"} if info.bands else {}
    with _quiet(), warnings.catch_warnings(action="ignore"):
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
    for key in (*METADATA, "antialias", "no_data"):
        proto.metadata_props.add(key=key, value=json.dumps(getattr(info, key)))
    return bytes(proto.SerializeToString())


@torch.no_grad()
def largest_error(content: bytes, deployed: Deployed, sizes: Sequence[Size] = CHECKED) -> float:
    """Compares onnxruntime's logits with PyTorch's. Raises if the relative error is too large."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    errors = []
    for size in sizes:
        # Scaled to the longer side, a batch could be far larger than anything in training.
        image = deployed.example(1 if deployed.info.longer_side else size[0], *size[1:])
        wanted = deployed(image)[0].numpy()
        if not np.isfinite(wanted).all():
            raise UserError("The model's output is not finite, so its weights are damaged.")
        logits, labels = session.run(None, {"image": image.numpy()})
        error = np.inf
        if logits.shape == wanted.shape and (labels == logits.argmax(1))[labels != IGNORE].all():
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
    """Returns the file's content, its largest error, and the sizes at which it was checked."""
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
