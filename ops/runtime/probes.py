"""Tiny experiments that tell whether a private part of torch still does what leanseg relies on.

Each takes the part, and returns False or raises if it does not. They run at import, so none may
draw a random number, touch a GPU, import the compiler, or run backward, whose threads forbid a
later fork.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks


def _ones() -> Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu")


def _ignore(*_: object) -> None:
    pass


def takes(*names: str) -> Callable[[Any], bool]:
    """Makes a probe that checks a method's arguments after `self`, without running it."""
    return lambda f: f.__code__.co_varnames[1 : f.__code__.co_argcount] == names


def takes_sync_arguments(function: Any) -> bool:
    tensors = "input", "weight", "bias", "running_mean", "running_var"
    return takes(*tensors, "eps", "momentum", "process_group", "world_size")(function.forward)


def gives_a_flag(function: Any) -> bool:
    return isinstance(function(), bool)


def tells_zeros(make_zeros: Any, is_zero: Any) -> bool:
    return bool(is_zero(make_zeros(2, device="cpu")) and not is_zero(_ones()))


def follows_changes(version_of: Any) -> bool:
    x = _ones()
    alias = x.detach()
    alias.data = x.new_empty(0)  # as a Witness does
    before = version_of(alias)
    x.zero_()
    return bool(before != version_of(alias) == version_of(x))


def counts_tensor_users(count: Any) -> bool:
    x = _ones().requires_grad_().clone()
    alone, reader = count(x), x.sin()
    saved = count(x)
    del reader
    return bool(alone == count(x) == 1 < saved)


def counts_storage_users(count: Any) -> bool:
    x = _ones()
    storage = x.untyped_storage()
    alone, alias = count(storage._cdata), x.detach()
    shared = count(storage._cdata)
    del alias
    return bool(alone == count(storage._cdata) == 2 < shared)


def tells_function_forward(forward_grad_enabled: Any) -> bool:
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any) -> Any:
            return forward_grad_enabled()

    return bool(forward_grad_enabled() and not Asks.apply())


def tells_transforms(is_active: Any) -> bool:
    inside = []
    torch.func.functionalize(lambda: inside.append(is_active()))()
    return inside == [True] and not is_active()


def tells_dual_level(level: Callable[[], int]) -> bool:
    if level() >= 0:  # levels belong to the process, and do not nest
        return forward_ad.unpack_dual(x := _ones()).primal is not x
    with forward_ad.dual_level():
        return level() >= 0


def gives_saved_tensor_hooks(current: Any) -> bool:
    pack, unpack = Tensor.detach, Tensor.clone
    with saved_tensors_hooks(pack, unpack):
        inside = current(False)
    return tuple(inside) == (pack, unpack) and current(False) is None


def tells_writes(schema_of: Any) -> bool:
    schema = schema_of(torch.ops.aten.add_.Tensor)
    target, other = schema.arguments[:2]
    names = schema.name, target.name
    return names == ("aten::add_", "self") and target.alias_info.is_write and not other.alias_info


def asserts(check: Any) -> bool:
    check(_ones()[0], "passes")
    try:
        check(_ones().zero_()[0], "fails")
    except RuntimeError:
        return True
    return False


def copies_each(copy: Any) -> bool:
    target = _ones().zero_()
    copy([target], [_ones()])
    return target.tolist() == [1, 1]


def is_context(make: Any) -> bool:
    return isinstance(make(), AbstractContextManager)


def wraps(decorator: Any) -> bool:
    return decorator(_ignore).__wrapped__ is _ignore


class _Intercepting(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> str:
        return "function"


def bypasses_subclasses(context: Any) -> bool:
    x = _ones().as_subclass(_Intercepting)
    with context():
        return x.dim() == 1


def holds_members(tables_of: Any) -> bool:
    module, weight, mean = nn.Module(), nn.Parameter(_ones()), _ones()
    module.weight = weight
    module.register_buffer("mean", mean)
    parameters, buffers = tables_of(module)
    return parameters["weight"] is weight and buffers["mean"] is mean


def holds_hooks(tables_of: Any) -> bool:
    module = nn.Module()
    tables = tables_of(module)
    handles = (
        module.register_forward_pre_hook(_ignore),
        module.register_forward_hook(_ignore, always_call=True),
    )
    expected = [[handle.id] for handle in (*handles, handles[1])]
    return [list(table) for table in tables] == expected


def gives_bases(base_of: Any) -> bool:
    x = _ones()
    return base_of(x.view(2)) is x and base_of(x) is None


def counts_nodes(count: Any) -> bool:
    before = count()
    _ones().requires_grad_().sin()
    return bool(count() == before + 1)


def notices_writes(is_unwritten: Any, watch: Any) -> bool:
    x = _ones()
    address = x.data_ptr()
    watch(x)
    x.sin()
    after_reading = is_unwritten(x)
    x.data.zero_()
    return bool(after_reading and not is_unwritten(x) and x.data_ptr() == address)


def gives_saved_tensors(saved_tensors_of: Any) -> bool:
    x = _ones().requires_grad_().clone()
    y = x.sin()
    [saved] = saved_tensors_of(y.grad_fn)
    was_plain = saved.unpack_hook is None and saved.data.data_ptr() == x.data_ptr()
    saved.register_hooks(lambda _: "packed", _ignore)
    return bool(was_plain and saved.data == "packed")
