"""Tensors that follow cheaply from a converted norm's output, which backward keeps anyway.

Such are SiLU's output, its product with a squeeze-and-excitation gate, an upsampled or joined map,
and a ReLU's copy with true zeros. Where a layer saves one of them, the norm's output is saved
instead, and backward makes the tensor again.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from leanseg.ops.conversion import operators
from leanseg.ops.recompute.history import replaced, tensors_in
from leanseg.ops.recompute.recipe import Recipe, as_a_repeat, compose
from leanseg.ops.recompute.tape import autocast_dtype
from leanseg.ops.runtime.ownership import Held, hooks_are_trusted, trusted_hooks
from leanseg.ops.runtime.torch_private import current_saved_tensor_hooks, pytree, version_of

MOST_CALLS = 24  # in one recipe

_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]

# A convolution is too dear to repeat for any reader but a norm that could not invert its output.
_convolved = WeakIdKeyDictionary()


class _TrueZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        with torch.enable_grad():
            return source.detach().relu()  # `recomputing` repeats only what runs with gradients

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient  # the layer applies ReLU's mask


def _compiled_true_zeros(source: Tensor) -> Tensor:
    """torch 2.11's compiler would not recompute an autograd function."""
    return source - source.detach().clamp(max=0)


class Rebuilt(Tensor):
    """Has stock's values and gradient, so code that bypasses it loses only the saving."""

    plain: Tensor
    recipe: Recipe
    version: int  # of `plain`, while the recipe gives it
    hooks: Any  # for saved tensors, when it was made
    source: Tensor  # under torch.compile, in place of those three

    @staticmethod
    def of(plain: Tensor, recipe: Recipe) -> "Rebuilt":
        rebuilt: Rebuilt = plain.as_subclass(Rebuilt)
        rebuilt.plain, rebuilt.recipe, rebuilt.version = plain, recipe, version_of(plain)
        rebuilt.hooks = current_saved_tensor_hooks()
        return rebuilt

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "reads_rebuilt") for kind in types):
            return NotImplemented
        return call_saving_sources(func, *args, **(kwargs or {}))


def as_a_source(output: Tensor) -> Tensor:
    """A layer's output, such that what is made from it can be rebuilt."""
    if torch.compiler.is_compiling() or not output.requires_grad:  # the compiler chooses itself
        return output
    return Rebuilt.of(output, Recipe.of(output))


def with_true_zeros(output: Tensor) -> Tensor:
    """A copy of a fused ReLU's output without the tiny negatives."""
    if not torch.compiler.is_compiling():
        recipe = compose(torch.relu, (Recipe.of(output),), {}, output.dtype)
        return Rebuilt.of(_TrueZeros.apply(output), recipe)
    plain = checkpoint(_compiled_true_zeros, output, use_reentrant=False)  # so that it is not saved
    rebuilt: Rebuilt = plain.as_subclass(Rebuilt)
    rebuilt.plain, rebuilt.source = plain, output
    return rebuilt


def plain(thing: Any) -> Any:
    """`thing`, with an ordinary tensor in place of each Rebuilt one."""
    if not any(isinstance(leaf, Rebuilt) for leaf in pytree.tree_leaves(thing)):
        return thing
    return pytree.tree_map(lambda leaf: leaf.plain if isinstance(leaf, Rebuilt) else leaf, thing)


def convolution_of(x: Tensor) -> Recipe | None:
    """The recipe for a convolution's output, if its input could be rebuilt. Ask only once."""
    state, recipe = _convolved.pop(x, (None, None))
    is_same = state == (version_of(x), current_saved_tensor_hooks())
    return recipe if is_same and recipe.is_current() else None


def call_saving_sources(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function's result on plain tensors. For a Rebuilt one, its sources are saved."""
    rebuilt = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Rebuilt)]
    if not rebuilt:
        return function(*args, **kwargs)
    if torch.compiler.is_compiling():
        return _call_compiled(function, rebuilt[0], *plain((args, kwargs)))
    if function in _DATA:  # a write through it raises no version
        rebuilt[0].version = -1
    current = [each for each in rebuilt if _is_usable(each)]
    if function in operators.WEIGHTED and args and current and args[0] is current[0]:
        x, dtype = current[0].plain, autocast_dtype(current[0].plain.device.type)
        if dtype not in (None, x.dtype) and x.dtype is not torch.float64:  # it would save a copy
            cast = Rebuilt.of(x.to(dtype), compose(Tensor.detach, (current[0].recipe,), {}, dtype))
            args, current = (cast, *args[1:]), [cast]
    plain_args, plain_kwargs = plain((args, kwargs))
    result = _call_with_hooks(function, plain_args, plain_kwargs, current)
    for each in rebuilt:  # an operation may return its input, as dropout does in eval mode
        if result is each.plain:
            return each
    name = operators.REPEATABLE.get(function)
    if name is None or type(result) is not Tensor or not result.requires_grad:
        return result
    return _with_recipe(result, name, function, args, kwargs)


def _is_current(rebuilt: Rebuilt) -> bool:
    """One that comes out of a compiled graph has no recipe."""
    version = vars(rebuilt).get("version")
    return version == version_of(rebuilt.plain) and rebuilt.recipe.is_current()


def _is_usable(rebuilt: Rebuilt) -> bool:
    """Not inside a checkpoint, if made outside: the second run may be given a plain tensor."""
    return _is_current(rebuilt) and rebuilt.hooks == current_saved_tensor_hooks()


def _with_recipe(
    result: Tensor, name: str, function: Any, args: Any, kwargs: dict[str, Any]
) -> Tensor:
    keeps_others = name in operators.KEEP_OTHER_OPERANDS
    for tensor in tensors_in([*args, *kwargs.values()]):
        if isinstance(tensor, Rebuilt):
            known = _is_usable(tensor)
        else:
            known = keeps_others and type(tensor) in (Tensor, torch.nn.Parameter)
            known = known and tensor.is_floating_point() and not tensor.is_inference()
        if not known:
            return result
    operands = replaced(
        (args, kwargs), Tensor, lambda t: t.recipe if isinstance(t, Rebuilt) else Recipe.of(t)
    )
    recipe = compose(function, operands[0], operands[1], result.dtype)
    if recipe.calls > MOST_CALLS:
        return result
    if name in operators.CONVOLUTIONS:
        _convolved[result] = (version_of(result), current_saved_tensor_hooks()), recipe
        return result
    return Rebuilt.of(result, recipe)


def _call_compiled(function: Any, first: Rebuilt, args: Any, kwargs: dict[str, Any]) -> Any:
    """The compiler cannot follow hooks, but a checkpoint tells it what to recompute."""
    is_true_zeros = hasattr(first, "source")
    if not (is_true_zeros and function in operators.WEIGHTED and args[0] is first.plain):
        return function(*args, **kwargs)

    def read(source: Tensor) -> Any:
        return function(_compiled_true_zeros(source), *args[1:], **kwargs)

    return checkpoint(read, first.source, use_reentrant=False)


def _call_with_hooks(
    function: Any, args: Any, kwargs: dict[str, Any], rebuilt: list[Rebuilt]
) -> Any:
    hooks = _SourceHooks([each for each in rebuilt if each.recipe.calls])
    if not hooks.rebuilt:
        return function(*args, **kwargs)
    trust = trusted_hooks() if hooks_are_trusted() else nullcontext()
    with ExitStack() as stack:
        stack.callback(hooks.rebuilt.clear)  # the hooks live until backward
        with suppress(RuntimeError):  # under disable_saved_tensors_hooks, it is saved whole
            stack.enter_context(saved_tensors_hooks(hooks.pack, hooks.unpack))
            stack.enter_context(trust)
        return function(*args, **kwargs)


class _SourceHooks:
    """Only the innermost saved-tensor hooks run, so these call the ones around them."""

    def __init__(self, rebuilt: list[Rebuilt]) -> None:
        self.rebuilt = rebuilt
        outer: Any = current_saved_tensor_hooks() or (_hold, Held.read)
        self.save, self.load = outer

    def pack(self, tensor: Tensor) -> tuple[Callable[..., Tensor], list[Any]]:
        matches = (each for each in self.rebuilt if tensor is each.plain and _is_current(each))
        recipe = next((each.recipe for each in matches), None) or Recipe.of(tensor)
        return recipe.function, [self.save(source) for source in recipe.sources]

    def unpack(self, packed: tuple[Callable[..., Tensor], list[Any]]) -> Tensor:
        function, saved = packed
        sources = [self.load(each) for each in saved]  # a checkpoint reruns here, with gradients
        with as_a_repeat():
            return function(*sources)


def _hold(tensor: Tensor) -> Held:
    return Held(tensor.detach())
