"""Reading weights from a file that someone else made, without running anything in it."""

import pickle
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from leanseg.errors import UserError

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model")
_PREFIXES = ("module", "_orig_mod")  # of DataParallel and of torch.compile
_TORCH_STARTS = (b"PK\x03\x04", b"\x80")  # torch.save's format, and its older one


def read_state_dict(path: str | Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or `torch.save` file, on the CPU, whatever its suffix.

    A checkpoint is unwrapped, and the keys of nested dicts are joined with dots.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}: give the path of a .safetensors or .pth file")
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise UserError(
            f"{path} cannot be read ({error.strerror}): check its permissions"
        ) from None

    content: object
    if start[8:9] == b"{":
        try:
            content = load_file(path)
        except SafetensorError as error:
            raise _damaged(path, error) from None
    elif start.startswith(_TORCH_STARTS):
        content = _unpickle(path)
    else:
        hint = " It is a Git LFS pointer." if start.startswith(b"version https://git-lfs") else ""
        raise UserError(
            f"{path} is not a file of weights.{hint} Give a .safetensors or .pth file, "
            "and check that its download worked"
        )

    while isinstance(content, Mapping):
        inner = [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
        if not inner:
            break
        content = inner[0]
    state = dict(_tensors(content, ()))
    if not state:
        raise UserError(f"{path} holds no named tensors: save a model's state_dict()")
    return state


def is_torch_file(path: Path) -> bool:
    """Whether `torch.save` wrote it, or its name says so and its download may have failed."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False
    if start[8:9] == b"{":  # safetensors
        return False
    return start.startswith(_TORCH_STARTS) or path.suffix in (".tar", ".pth", ".pt")


def _unpickle(path: Path) -> object:
    # Training scripts often store their arguments, which are plain data.
    allowed = torch.serialization.safe_globals([Namespace])
    with path.open("rb") as file, allowed, warnings.catch_warnings(action="ignore"):
        try:  # given a path, torch would go by its suffix
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            foreign = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
            # A file that ends within a name looks like one with an unknown name.
            ended = not file.read(1) and not zipfile.is_zipfile(file)
            if ended or not (foreign or "TorchScript" in str(error)):
                raise _damaged(path, error) from None
    raise UserError(
        f"{path} holds Python objects besides tensors, and loading them could run code. If you "
        "trust it, load it yourself and save only the state_dict()"
    )


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is cut off or damaged ({type(error).__name__}): copy or download it again"
    )


def _tensors(content: object, names: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors(value, (*names, *str(key).split(".")))
    elif isinstance(content, Tensor) and names:
        yield ".".join(name for name in names if name not in _PREFIXES), content
