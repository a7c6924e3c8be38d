"""Which of PyTorch's operators can be called again, how, and at what cost."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.recompute.history import Layout
from leanseg.ops.runtime.torch_private import schema_of

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_DRAWS_IN_PLACE = ("bernoulli_", "uniform_", "normal_")
# A GPU sums these in another order each time, which could flip a maximum or a sign after them.
_UNORDERED = ("index_add", "index_put", "_index_put", "index_reduce", "scatter", "put", "cumsum")

# A pass over one number in memory takes as long as this many multiply-adds: about 50 on a CPU, and
# 200 on a GPU. One figure serves both, so that a plan depends on the network alone.
PASS = 64


class Traits(NamedTuple):
    """What an operator's schema says about it."""

    name: str
    arguments: tuple[str, ...]
    writes: tuple[int, ...]  # the arguments that it may change
    statistics: tuple[int, ...]  # running statistics, which norms change without saying so
    is_view: bool
    repeatable: bool
    random: bool


@cache
def traits_of(operator: Any) -> Traits:
    """Reads an operator's schema."""
    schema = schema_of(operator)
    space, _, name = schema.name.partition("::")
    arguments = tuple(argument.name for argument in schema.arguments)
    statistics = tuple(i for i, each in enumerate(arguments) if each.startswith("running_"))
    writes = tuple(
        index
        for index, argument in enumerate(schema.arguments)
        # Collectives write to their arguments without saying so, too.
        if space == "c10d" or (argument.alias_info and argument.alias_info.is_write)
        # RReLU's noise is saved before it is drawn, so the saved tensor must follow that write.
        if index not in statistics and argument.name != "noise"
    )
    reshapes = torch.Tag.inplace_view in operator.tags and not name.startswith(("resize", "set_"))
    # A blank tensor may be filled by a kernel that PyTorch knows nothing of.
    blank = name.startswith(("new_", "resize", "set_")) or name.endswith("_like")
    repeatable = space == "aten" and not (blank or reshapes or operator.is_view)
    repeatable &= not {"out", "noise", "dropout_state"} & set(arguments)
    repeatable &= not name.startswith(_UNORDERED) and "rnn" not in name  # its results need a graph
    random = torch.Tag.nondeterministic_seeded in operator.tags
    writes = () if reshapes else writes
    return Traits(name, arguments, writes, statistics, operator.is_view, repeatable, random)


def fills_storage(traits: Traits, args: tuple[Any, ...]) -> bool:
    """Whether it draws every number of its first argument's storage, as for a dropout mask."""
    return traits.name in _DRAWS_IN_PLACE and args[0].nbytes == args[0].untyped_storage().nbytes()


def on_blank(operator: Any, layout: Layout, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator that fills its first argument, on a new tensor."""
    dtype, shape, strides, _ = layout
    return operator(
        torch.empty_strided(shape, strides, dtype=dtype, device=device), *args, **kwargs
    )


def convolve_again(rest: tuple[Any, ...], x: Tensor, *weights: Tensor) -> Tensor:
    """`F.conv2d` with its weight and any bias cast as autocast did."""
    weight, bias, *_ = *[each.to(x.dtype) for each in weights], None
    return F.conv2d(x, weight, bias, *rest)


def on_copies(
    function: Callable[..., Any], args: Sequence[Any], places: tuple[int, ...]
) -> tuple[Callable[..., Any], list[Any]]:
    """A function that gets copies of those arguments as they are now, and the other arguments."""
    copies = {i: args[i].clone() for i in places if i < len(args) and args[i] is not None}

    def again(*rest: Any, **kwargs: Any) -> Any:
        fresh = (copies[i].clone() if i in copies else arg for i, arg in enumerate(rest))
        return function(*fresh, **kwargs)

    return again, [None if i in copies else arg for i, arg in enumerate(args)]


def with_same_draws(
    operator: Callable[..., Any], traits: Traits, device: torch.device
) -> Callable[..., Any] | None:
    """The operator, which draws on its first call and draws the same again on later ones.

    None if that cannot be done. A repeat leaves the device's generator as it finds it.
    """
    if device.type == "meta" or (device.type == "cpu" and "attention" in traits.name):
        return operator  # the CPU's fused attention has no dropout
    if device.type == "cpu":
        return partial(_draw_privately, operator, []) if "generator" in traits.arguments else None
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph draws other numbers on each replay
    return partial(_draw_on_device, operator, device, [])


def _draw_privately(operator: Any, first: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Draws from a copy of the CPU's generator, which a loader's thread may use at any moment."""
    is_first = not first
    if is_first:
        first.append(torch.get_rng_state())
    generator = torch.Generator().set_state(first[0])
    result = operator(*args, **{**kwargs, "generator": generator})
    if is_first:
        torch.set_rng_state(generator.get_state())
    return result


def _draw_on_device(
    operator: Any, device: torch.device, first: list[Tensor], *args: Any, **kwargs: Any
) -> Any:
    module = torch.get_device_module(device)
    present = module.get_rng_state(device)
    if not first:
        first.append(present)
        return operator(*args, **kwargs)
    module.set_rng_state(first[0], device)
    try:
        return operator(*args, **kwargs)
    finally:
        module.set_rng_state(present, device)


def arithmetic_of(traits: Traits, args: tuple[Any, ...], result: Tensor) -> int:
    """The multiply-adds of a call, or their equal in time, besides reading and writing memory."""
    if traits.name == "convolution":
        is_transposed = args[6]
        return int(args[1].shape[1:].numel() * (args[0] if is_transposed else result).numel())
    if traits.name in _PRODUCTS:
        return int(args[-1].shape[-2] * result.numel())
    if "attention" in traits.name:
        return int(2 * args[1].shape[-2] * result.numel())
    return 2 * PASS * result.numel() * traits.random
