"""`leanseg export`: writes a checked ONNX file, and a state dict with BatchNorm's keys."""

from pathlib import Path

import torch

from leanseg.config.schema import Config
from leanseg.engine.datasets.marks import weights_marks
from leanseg.engine.gpu import allow_tf32
from leanseg.engine.inference.onnx_export import Deployed, checked_onnx, require_packages
from leanseg.engine.inference.trained import load_model, made_folder, weights_path
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.spec import ModelSpec
from leanseg.models.weights.foreign import State, translate
from leanseg.outputs import Outputs
from leanseg.wording import printable


def run(cfg: Config) -> None:
    weights = weights_path(cfg)
    if cfg.export.onnx:
        require_packages()
    model, info = load_model(cfg)
    out = Path(cfg.out) if cfg.out else weights.parent
    onnx_file = out if out.suffix.lower() == ".onnx" else out / f"{weights.stem}.onnx"
    stem = made_folder(onnx_file.parent) / onnx_file.stem
    plain, torchvisions = Path(f"{stem}_state_dict.pt"), Path(f"{stem}_torchvision.pt")
    wanted = {plain: True, torchvisions: _is_torchvisions(info.spec), onnx_file: cfg.export.onnx}
    marks = weights_marks([weights], onnx_file.parent)
    outputs = Outputs(marks)
    outputs.claim([path for path in wanted if wanted[path]])
    # An earlier ONNX file is as good as new while the weights are the same.
    unwanted = (path for path in wanted if not (wanted[path] or Outputs(marks[:1]).owns(path)))
    for path in outputs.remove(unwanted):
        print(printable(f"Removed {path}, which held earlier weights"))

    module = model.network if isinstance(model, WholeNetwork) else model
    state = {key: value.contiguous() for key, value in module.state_dict().items()}
    _save(outputs, state, plain, "with BatchNorm's keys")
    if wanted[torchvisions]:
        arguments = f"num_classes={info.spec.classes}, aux_loss={info.spec.aux}"
        network = f"for torchvision's deeplabv3_{info.spec.backbone}({arguments})"
        _save(outputs, _in_torchvisions_keys(state, info.spec, weights), torchvisions, network)
    if cfg.export.onnx:
        _save_onnx(outputs, Deployed(model, info).eval(), onnx_file)
    elif info.image_scale:
        print(f"  The network expects images that are scaled by {info.image_scale:g}.")


def _save_onnx(outputs: Outputs, deployed: Deployed, onnx_file: Path) -> None:
    print("Tracing the model for ONNX...", flush=True)
    info = deployed.info
    allow_tf32(False)
    torch.backends.cudnn.allow_tf32 = False  # the exporter reads this flag, which fails if unset
    content, error, sizes = checked_onnx(deployed, info)
    outputs.write(onnx_file, content)
    print(printable(f"Wrote {onnx_file} ({len(content) / 2**20:.1f} MiB)"))
    if info.bands:
        print(f"  Give it all of an image's bands: it takes {list(info.bands)}, counted from 1.")
    if side := info.longer_side:
        print(f"  It scales each image to a longer side of {side}, and the result back.")
    if info.image_scale:
        print(f"  It scales each image by {info.image_scale:g}, and the result back.")
    bands = "bands" if info.bands else info.spec.bands
    print(
        f"  image: float32, batch × {bands} × height × width, not normalised\n"
        f"  logits: batch × {info.spec.classes} × height × width; labels: batch × height × width\n"
        f"  onnxruntime agrees with PyTorch at {len(sizes)} size{'s' * (len(sizes) > 1)}, to "
        f"{error:.0e} of the largest logit"
    )
    if len(sizes) == 1:
        size = "×".join(map(str, info.crop))
        print(f"  This network's code fixes its sizes, so the file takes one image of {size}.")


def _is_torchvisions(spec: ModelSpec) -> bool:
    design = spec.head, spec.output_stride, spec.activation, spec.bands, spec.head_channels
    return design == ("deeplab", 8, "relu", 3, 256) and spec.backbone in ("resnet50", "resnet101")


def _in_torchvisions_keys(state: State, spec: ModelSpec, weights: Path) -> State:
    """Renames the tensors for torchvision, which reverses what `init=` does to its keys."""
    import torchvision

    with torch.device("meta"):
        theirs = torchvision.models.get_model(
            f"deeplabv3_{spec.backbone}", weights_backbone=None, aux_loss=spec.aux
        ).state_dict()
    ours = translate(theirs, weights).state
    return {key: state[our_key] for key, our_key in zip(theirs, ours, strict=True)}


def _save(outputs: Outputs, state: State, path: Path, what: str) -> None:
    with outputs.file(path) as file:
        torch.save(state, file)
    print(printable(f"Wrote {path}, {what}"))
