"""`leanseg.train`, `check` and `evaluate`: each makes its command's config, and runs the command.

They import the commands inside `as_it_was`, since those imports change process-wide settings.
"""

import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from leanseg import clock
from leanseg.api.arguments import Classes, Overrides, configured
from leanseg.api.state import as_it_was
from leanseg.config.given import Callback, Given
from leanseg.config.load import load_config
from leanseg.config.saved import config_for, evaluation_config
from leanseg.errors import Stopped, UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from leanseg.commands.train import Run


def train(
    overrides: Overrides = (),
    *,
    network: "nn.Module | None" = None,
    train_set: Any = None,
    val_set: Any = None,
    classes: Classes = None,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    callbacks: Sequence[Callback] = (),
) -> "Run":
    """Trains as `leanseg train` does, and returns the run's `folder` and `summary`.

    overrides: the command line's key=value words.
    network: normalised images in, logits of any resolution out. A copy of it is trained.
    train_set, val_set: anything with a length whose items are (image, mask). An image is
        height × width × bands. A mask is height × width, with 255 for pixels to ignore.
    classes: their names, in the order of their ids.
    loss: loss(logits, masks), given full-size float32 logits and int64 masks.
    callbacks: functions that get each line of metrics.jsonl as a dict, on rank 0.
    """
    clock.restart()
    if train_set is None and val_set is not None:
        raise UserError("val_set= needs a train_set=. To score a model, use leanseg.evaluate.")
    with as_it_was(), ExitStack() as stack:
        import torch

        from leanseg.api import objects
        from leanseg.commands import train as command
        from leanseg.engine.device import pick_device

        objects.require_module(network)
        objects.require_loss(loss)
        given = Given(network, train_set, val_set, loss, objects.checked_callbacks(callbacks))
        cfg = configured(config_for, overrides, given, classes)
        if (device := pick_device(cfg)).type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.random.fork_rng([device]))
        try:
            with objects.left_untrained(network):
                run = command.run(cfg)
        except Stopped as stop:
            if stop.status == 128 + signal.SIGINT:  # which must also end a loop over runs
                raise KeyboardInterrupt(str(stop)) from None
            raise
        if network is not None:
            print(f"A copy was trained. To use it: leanseg.load({str(run.folder)!r}, network=...)")
    return run


def check(
    overrides: Overrides = (),
    *,
    train_set: Any = None,
    val_set: Any = None,
    classes: Classes = None,
) -> dict[str, Any]:
    """Checks data as `leanseg check` does, and returns what check.json holds."""
    with as_it_was():
        from leanseg.commands import check as command

        given = Given(train_set=train_set, val_set=val_set)
        return command.run(configured(load_config, overrides, given, classes))


def evaluate(
    overrides: Overrides = (),
    *,
    network: "nn.Module | None" = None,
    val_set: Any = None,
    classes: Classes = None,
) -> dict[str, Any]:
    """Scores `weights=` as `leanseg evaluate` does, and returns what evaluation.json holds.

    The classes of a `val_set` are the model's own, unless `classes` names them.
    """
    with as_it_was():
        from leanseg.api.objects import require_module
        from leanseg.commands import evaluate as command

        require_module(network)
        given = Given(network=network, val_set=val_set)
        return command.run(configured(evaluation_config, overrides, given, classes))
