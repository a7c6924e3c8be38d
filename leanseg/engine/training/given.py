"""A run with objects from Python: on several ranks, and when it is resumed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from leanseg.config.given import Given
from leanseg.config.run_folder import FIRST_WEIGHTS
from leanseg.config.schema import Config
from leanseg.data.items import Items
from leanseg.data.source import DataSet, Source
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.files import atomic_file
from leanseg.models.external.copies import copy_of
from leanseg.processes import python_line


def require_same_objects(cfg: Config) -> None:
    """Refuses a resume whose Python objects differ, since a default would take one's place."""
    names = cfg.given.names() if cfg.given else []
    if names == cfg.from_python:
        return
    words = [f"resume={cfg.resume}"] if cfg.resume else []
    if missing := [name for name in cfg.from_python if name not in names]:
        raise UserError(
            f"This run was given its {' and '.join(missing)} in Python, and no file can hold "
            f"that. Give the same again: {python_line(words, cfg.from_python)}"
        )
    extra = " or ".join(f"{name}=" for name in names if name not in cfg.from_python)
    raise UserError(
        f"This run was started without {extra}. Leave that out, or start a new run from this "
        f"one's weights with init={cfg.resume}."
    )


def checked_items(check: Callable[[], DataSet], given: Given, world: World) -> DataSet:
    """Checks a data set from Python on rank 0, and joins the findings to each rank's own items."""

    def holding(data_set: DataSet, objects: Given) -> DataSet:
        def held(source: Source) -> Items:
            assert isinstance(source, Items)
            return replace(source, items=getattr(objects, source.title))

        return replace(data_set, train=held(data_set.train), val=held(data_set.val))

    findings = world.on_rank_zero(lambda: holding(check(), Given()))
    return holding(findings, given)


def save_first_weights(cfg: Config, folder: Path) -> None:
    """Saves the first weights of a network from Python.

    A module that is made again for a resume has other random weights. The twin needs these.
    """
    if cfg.given and cfg.given.network is not None:
        layout, state = torch.contiguous_format, _state(cfg.given.network)
        tensors = {key: state[key].to("cpu", memory_format=layout, copy=True) for key in state}
        with atomic_file(folder / FIRST_WEIGHTS) as file:
            file.write(safetensors.torch.save(tensors))


def given_as_at_first(cfg: Config, folder: Path, world: World) -> Given | None:
    """Returns the run's Python objects. On a resume, the network gets its first weights back."""
    given = cfg.given
    if not (cfg.resume and given and given.network is not None):
        return given
    first = world.on_rank_zero(lambda: _read(folder / FIRST_WEIGHTS))
    if first is None:
        return given
    network = copy_of(given.network)
    was, now = ({k: list(v.shape) for k, v in state.items()} for state in (first, _state(network)))
    if key := next((key for key in now | was if was.get(key) != now.get(key)), None):
        raise UserError(
            f"This {type(network).__name__} is not the run's network: its {key} is "
            f"{now.get(key, 'missing')}, and the run's is {was.get(key, 'missing')}. Make it with "
            "the same class and arguments."
        )
    network.load_state_dict(first, strict=False)
    return replace(given, network=network)


def _read(path: Path) -> dict[str, Tensor] | None:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError):
        print(f"{path} cannot be read, so a new twin starts from the weights given now.")
        return None


def _state(network: nn.Module) -> dict[str, Tensor]:
    state = network.state_dict()
    return {key: value for key, value in state.items() if not nn.parameter.is_lazy(value)}
