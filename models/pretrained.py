"""Loads first weights: a pretrained backbone's, or a whole model's to fine-tune."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from leanseg.choices import CUSTOM, DESIGNS, DINOV2
from leanseg.errors import UserError
from leanseg.models.backbones.base import Backbone
from leanseg.models.external.timm_models import Record, fitted_weights, published
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from leanseg.models.weights.files import read_state_dict
from leanseg.models.weights.foreign import (
    AUTHORS_IMAGENET_MD5,
    AUTHORS_REPOSITORY,
    Imported,
    State,
    translate,
)

_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")
_CONFIG = "config.json"  # timm saves one beside its weights
_LATE_STAGES = r"encoder\.model\.layer[34]\."
_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_UNET_FIRST_CONV = "head.details.0.0.conv.weight"  # that head reads the image too


def load_pretrained(model: Model, source: bool | str) -> str:
    """Load the backbone from its default weights (True), a timm name or a file.

    Returns a line that says what was loaded. Weights that cannot be had are an error.
    """
    if source is False:
        return "random weights"
    if model.spec.head == CUSTOM:
        if source is True:
            return "the weights that your network makes for itself"
        raise UserError(f"a network of your own takes its weights as init={source}")
    source = source_of(model.spec, source)
    path = file_of(source)
    if model.spec.timm_name:
        _load_timm(model, read_state_dict(path), source)
        return f"backbone from {source} (a timm network)"
    imported = translate(read_state_dict(path), path)
    notes = _load_backbone(model, imported, source)
    return "; ".join([f"backbone from {source} ({imported.origin})", *notes])


def source_of(spec: ModelSpec, source: Literal[True] | str) -> str:
    """The file or the hub's repository that a value of `model.pretrained` stands for."""
    if source is True:
        source = _hub_name(spec.timm_name) if spec.timm_name else default_weights(spec.backbone)
    return f"timm/{source}" if _is_hub_name(source) and "/" not in source else source


def file_of(source: str) -> Path:
    """Finds the weights on this machine. A repository's are downloaded, unless they are cached."""
    return _download(source) if _is_hub_name(source) else Path(source).expanduser()


def record_of(spec: ModelSpec, source: str) -> Record | None:
    """The normalisation and the licence of a file's or a repository's weights, if they are stated.

    timm's own table comes first. It needs no network, and has licences that the hub's copies lack.
    """
    if is_on_hub := _is_hub_name(source):
        for name in filter(None, (source.partition("/")[2], spec.timm_name)):
            with suppress(UserError):
                if published(name).hf_hub_id == source:
                    return Record.from_timm(vars(published(name)))
    # The file may be missing or another library's, and then it says nothing.
    with suppress(UserError, OSError, ValueError, KeyError, TypeError, AttributeError):
        path = _download(source, _CONFIG) if is_on_hub else file_of(source).with_name(_CONFIG)
        config = json.loads(path.read_bytes())
        ours = (spec.timm_name or spec.backbone).partition(".")[0]
        if is_on_hub or config["architecture"] == ours:  # a folder may hold several networks
            return Record.from_timm(config.get("pretrained_cfg", config))  # flat before timm 0.8
    return None


def load_initial(model: Model, path: str | Path, same_classes: bool) -> str:
    """Load the backbone, and each part of the heads that the file has in the same shape.

    The classifiers stay new unless the classes are the same. Returns a line that says all this.
    """
    path = Path(path).expanduser()
    if isinstance(model, WholeNetwork):
        return _load_whole(model, read_state_dict(path), str(path), same_classes)
    imported = translate(read_state_dict(path), path)
    notes = _load_backbone(model, imported, str(path))
    first = imported.state.get(_UNET_FIRST_CONV)
    if first is not None and first.dim() == 4 and first.shape[1] != model.spec.bands:
        imported.state[_UNET_FIRST_CONV] = adapt_bands(first, model.spec.bands)
    loaded, new = ["backbone"], []
    for head_name, head in model.named_children():
        if head is model.backbone:
            continue
        whole = True  # a classifier means nothing on top of new layers
        for name, part in head.named_children():
            name = f"{head_name}.{name}"
            state = _below(imported.state, name)
            wanted = not name.endswith(".classifier") or (same_classes and whole)
            if wanted and _mismatch(part, state) is None:
                _load(part, state, str(path))
                loaded.append(name)
            else:
                new.append(name)
                whole = False
    if new:
        notes.insert(0, f"new: {', '.join(new)}")
    return "; ".join([f"{', '.join(loaded)} from {path} ({imported.origin})", *notes])


def default_weights(backbone: str) -> str:
    if backbone in DESIGNS:
        return DESIGNS[backbone].imagenet
    if backbone in DINOV2:
        return DINOV2[backbone].weights
    if backbone not in AUTHORS_IMAGENET_MD5:
        raise UserError(f"{backbone} has no default weights: use model.pretrained=FILE or false")
    raise UserError(
        f"the only ImageNet weights for {backbone} are the paper's authors'. Download them by the "
        f"link in the README of {AUTHORS_REPOSITORY} (md5 {AUTHORS_IMAGENET_MD5[backbone]}) and "
        "pass model.pretrained=FILE, or start from random weights with model.pretrained=false"
    )


def adapt_bands(weight: Tensor, bands: int) -> Tensor:
    """Adapts a first convolution to other bands, with the same response to a grey image.

    The bands take the old filters in turn, and share the ones that are taken twice or not at all.
    """
    old = weight.shape[1]
    if bands < old:
        return weight[:, :bands] + weight[:, bands:].sum(1, keepdim=True) / bands
    taken = torch.arange(bands) % old
    return weight[:, taken] / taken.bincount()[taken].view(1, bands, 1, 1)


def _hub_name(timm_name: str) -> str:
    record = published(timm_name)
    if not record.hf_hub_id or record.hf_hub_filename:
        raise UserError(
            f"timm publishes no weights for {timm_name} that leanseg can fetch: use "
            "model.pretrained=FILE, or false for a random start"
        )
    return str(record.hf_hub_id)


def _load_timm(model: Model, state: State, source: str) -> None:
    owner: Any = model if isinstance(model, WholeNetwork) else model.backbone
    try:
        _load(owner.timm, fitted_weights(owner.make_timm, state), source)
    except ValueError as error:
        raise UserError(
            f"the weights in {source} are not timm's for a {model.spec.timm_name}: {error}. Set "
            "backbone.name= to the network that they are for. A leanseg model goes in as init="
        ) from None


def _load_whole(model: WholeNetwork, state: State, source: str, same_classes: bool) -> str:
    """Loads a leanseg model or the network's own state dict. Only its end layers may differ."""
    network, notes = model.network, []
    own = network.state_dict()
    if state.keys().isdisjoint(own):
        state = _below(state, "network")
    if model.spec.smp_arch and not _below(state, "encoder.model"):  # smp's own ResNet encoders
        state = {re.sub(r"^encoder\.", "encoder.model.", key): state[key] for key in state}
        if model.spec.smp_arch == "PSPNet":  # they hold two stages that it never runs
            state = {k: v for k, v in state.items() if not re.match(_LATE_STAGES, k)}
    layers = {n: m for n, m in network.named_modules() if isinstance(m, _LAYERS)}
    last = set() if same_classes else model.last_of(layers.values())
    for name, layer in layers.items():
        key = f"{name}.weight"
        old, new = state.get(key, layer.weight), layer.weight
        axis = int(isinstance(layer, nn.ConvTranspose2d))  # of the outputs
        if old.dim() != new.dim():
            continue
        outputs = new.shape[axis]
        if outputs == model.spec.classes and (old.shape[axis] != outputs or layer in last):
            state |= {f"{name}.{part}": value for part, value in layer.state_dict().items()}
            notes.append(f"new: {name}")
        elif isinstance(layer, nn.Conv2d) and old.shape[1] != new.shape[1] == model.spec.bands:
            state[key] = adapt_bands(old, model.spec.bands)
            notes.append(f"{name} adapted from {old.shape[1]} bands to {model.spec.bands}")
    if problem := _mismatch(network, state):
        raise UserError(
            f"the weights in {source} are not those of {model.spec.title}: {problem}. Choose the "
            "network that they are for, or give a backbone's weights as model.pretrained="
        )
    _load(network, state, source)
    return "; ".join([f"the network from {source}", *notes])


def _is_hub_name(source: str) -> bool:
    return (
        not Path(source).expanduser().exists()
        and not source.lower().endswith(_FILE_SUFFIXES)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII) is not None
    )


def _download(repository: str, name: str = "model.safetensors") -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    try:
        # The cache first: every rank and every later run then gets the same file, offline too.
        cached = try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's own errors, and those of whichever client it uses
        raise UserError(
            f"could not get {repository} from the Hugging Face hub ({type(error).__name__}), and "
            "no file has that name. Check the name (timm's have a tag, as in resnet50.a1_in1k) and "
            "the network. Or pass model.pretrained=FILE with the backbone= that it fits, or "
            "model.pretrained=false for a random start"
        ) from error


def _load_backbone(model: Model, imported: Imported, source: str) -> list[str]:
    spec, state, notes = model.spec, _below(imported.state, "backbone"), []
    first_conv = cast(Backbone, model.backbone).first_conv
    first = state.get(first_conv)
    if first is not None and first.dim() == 4 and first.shape[1] != spec.bands:
        state[first_conv] = adapt_bands(first, spec.bands)
        notes.append(f"first convolution adapted from {first.shape[1]} bands to {spec.bands}")
    if problem := _mismatch(model.backbone, state):
        raise UserError(
            f"the weights in {source} are not those of a {spec.backbone}: {problem}. "
            "Set backbone= to the network that they are for"
        )
    _load(model.backbone, state, source)
    if imported.activation not in (None, spec.activation):
        notes.append(
            f"they were trained with bn.activation={imported.activation}, not {spec.activation}"
        )
    return notes


def _below(state: State, name: str) -> State:
    prefix = f"{name}."
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _mismatch(module: nn.Module, state: State) -> str | None:
    own = module.state_dict()
    for key, value in own.items():
        if key not in state:
            if not key.endswith("num_batches_tracked"):
                return f"{key} is missing"
        elif state[key].shape != value.shape:
            return f"{key} has shape {tuple(state[key].shape)}, not {tuple(value.shape)}"
    extra = next((key for key in state if key not in own), None)
    return None if extra is None else f"it has no {extra!r}"


def _load(module: nn.Module, state: State, source: str) -> None:
    own = module.state_dict()
    for key, value in state.items():
        if not value.isfinite().all() and own[key].isfinite().all():  # masks hold -inf
            raise UserError(f"{source} has NaN or infinite values in {key}: use an earlier file")
    module.load_state_dict(own | state)
