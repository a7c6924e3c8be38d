"""Every private part of torch that leanseg uses, under a plain name. A new torch may change them.

C functions are bound and not wrapped, because the layer calls several of them in every pass.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, _compile, nn
from torch._subclasses import fake_tensor
from torch.nn.modules import _functions, batchnorm
from torch.utils import _python_dispatch, _pytree

# Tensors
FakeTensor = fake_tensor.FakeTensor
is_view = Tensor._is_view
is_zero_tensor = Tensor._is_zerotensor  # autograd's zeros, which have no memory
version_of: Callable[[Tensor], int] = attrgetter("_version")  # raised by each in-place change
tensor_use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
storage_use_count = torch._C._storage_Use_Count  # takes a `storage_handle`
storage_handle: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
tensor_without_storage = Tensor._make_wrapper_subclass
assert_async = torch._assert_async
copy_each = torch._foreach_copy_  # (targets, sources)
pytree = _pytree

# Autograd, dispatch and tracing
forward_grad_enabled = torch._C._is_fwd_grad_enabled
in_func_transform = torch._C._are_functorch_transforms_active
current_saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_torch_function = torch._C.DisableTorchFunctionSubclass
outside_graph = _compile._disable_dynamo  # torch.compiler.disable, with a lazy compiler import
profiler_is_running = torch._C._autograd._profiler_enabled
ProfilerEvent = torch._C._profiler._EventType

# Modules and loaders
NormBase = batchnorm._NormBase
BatchNorm = batchnorm._BatchNorm
SyncBatchNormFunction = _functions.SyncBatchNorm
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOK_TABLES = tuple(getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES)
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
COMPILED_CALL = "_compiled_call_impl"  # the attribute that Module.compile sets
RANK_CHECK, CHANNEL_CHECK = "_check_input_dim", "_check_non_zero_input_channels"  # norms' methods
get_convolution: Callable[[nn.Conv2d], Callable[..., Tensor]] = attrgetter("_conv_forward")
stop_workers: Callable[[Any], None] = methodcaller("_shutdown_workers")  # of a loader's iterator


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_export() -> bool:
    """torch.compiler.is_exporting() is true under torch.compile too, in torch 2.11."""
    return torch.compiler._is_exporting_flag


def profiler_roots(profile: Any) -> Any:
    return profile.kineto_results.experimental_event_tree()


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def parameters_and_buffers(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def remove_forward_hooks(module: nn.Module, unwanted: Callable[[object], bool]) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if unwanted(hook)]:
            del table[key]
            module._forward_hooks_always_called.pop(key, None)


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv._conv_forward(x, weight, bias)  # type: ignore[no-any-return]


def set_convolution(conv: nn.Conv2d, function: Callable[..., Tensor]) -> None:
    vars(conv)["_conv_forward"] = function
