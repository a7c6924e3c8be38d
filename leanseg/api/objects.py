"""Checks the network, loss and callbacks that a user passes to `leanseg.train`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from torch import nn

from leanseg.data.source import IGNORE
from leanseg.errors import UserError


def require_module(network: object) -> None:
    if network is not None and not isinstance(network, nn.Module):
        raise UserError(
            f"network= is a {type(network).__name__}. Give a torch.nn.Module that is made already, "
            "as in network=MyNet()."
        )


def require_loss(loss: Any) -> None:
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise UserError(
            f"loss= is a {type(loss).__name__}. Give a function of logits and masks, such as "
            f"torch.nn.CrossEntropyLoss(ignore_index={IGNORE})."
        )
    # Asked now, since on a GPU a label out of range would end the whole process.
    if getattr(loss, "ignore_index", IGNORE) != IGNORE:
        raise UserError(
            f"The loss has ignore_index={loss.ignore_index}, but masks have {IGNORE} for pixels to "
            f"ignore, as does the padding of a crop. Make it with ignore_index={IGNORE}."
        )
    if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise UserError(
            "The loss has parameters, and only the network's are trained. To keep them as they "
            "are, give loss.requires_grad_(False)."
        )


def checked_callbacks(callbacks: Any) -> tuple[Any, ...]:
    functions = tuple(callbacks) if isinstance(callbacks, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise UserError("callbacks must be a list of functions, such as callbacks=[print].")
    return functions


@contextmanager
def left_untrained(network: nn.Module | None) -> Iterator[None]:
    """Raises if a gradient reaches the user's own module, since the trained copy would miss it."""

    def refuse(_gradient: object) -> NoReturn:
        raise UserError(
            "The loss or the network's code uses your module through a variable outside it, but a "
            "copy of the module is trained. Inside the network, reach its layers through self. "
            "For a penalty on the weights, use optim.weight_decay."
        )

    with ExitStack() as stack:
        for weight in network.parameters() if network is not None else ():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                stack.enter_context(weight.register_hook(refuse))
        yield
