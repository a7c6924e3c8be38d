"""A copy of a user's module that shares nothing trainable with it."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import nn

from leanseg.errors import UserError


def copy_of(module: nn.Module) -> nn.Module:
    """Copies a module with its lambdas and hooks, which `deepcopy` would leave on the original."""
    functions = {f for part in module.modules() for f in _closures(vars(part))}
    cells = {id(cell): (cell, CellType()) for f in functions for cell in f.__closure__ or ()}
    memo: dict[int, Any] = {id(f): _with_cells(f, cells) for f in functions}
    try:
        copy = deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"{type(module).__name__} cannot be copied ({str(error).splitlines()[0]}), and leanseg "
            "works on a copy. Make it afresh, without open files, locks or a stored output."
        ) from error
    for old, new in cells.values():
        if old != CellType():  # not a name that was never set
            new.cell_contents = memo.get(id(old.cell_contents), old.cell_contents)
    for function in functions:
        defaults = function.__defaults__ or ()
        memo[id(function)].__defaults__ = tuple(memo.get(id(each), each) for each in defaults)
    return copy


def _closures(value: object, depth: int = 3) -> Iterator[FunctionType]:
    """Yields the closures among a module's attributes, its lists and its dicts of hooks."""
    if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
        yield value
    elif isinstance(value, partial):
        yield from _closures(value.func)
    elif isinstance(value, Mapping | list | tuple) and depth:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _closures(item, depth - 1)


def _with_cells(old: FunctionType, cells: dict[int, tuple[CellType, CellType]]) -> FunctionType:
    closure = tuple(cells[id(cell)][1] for cell in old.__closure__ or ())
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__ = old.__kwdefaults__
    vars(new).update(vars(old))
    return new
