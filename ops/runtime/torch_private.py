"""Every private part of torch that leanseg uses, under a plain name. A new torch may change them.

So each is looked up and probed at import. One that fails gets a stand-in or closes a gate, and one
warning says what is lost. Results stay right.

C functions are bound and not wrapped, because the layer calls several of them in every pass.

A part that is too costly to call at import is checked by name or signature, and each memory meter
on a known allocation at its first use. To use another private part, add it to `PARTS` with what its
loss costs: the tests then remove it, and compare results with float64 stock operators.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

from leanseg.ops.runtime import fallbacks, probes
from leanseg.ops.runtime.lookup import Part, warn_of, working

# What a failure costs
SAVINGS = (
    "no memory is saved: the layer and the loss run on stock operators, and nothing is recomputed"
)
OVERWRITING = "the layer writes to a new tensor, and not over its input"
REVERSION = "revert refuses hand-placed layers"
RECORDING = "nothing is recomputed, and convert saves no memory"
HANDING_OVER = "outside convert and recomputing, a layer saves memory only where it inverts"
MEASURING = "memory is not measured on a CPU"
ESTIMATING = (
    f"memory is not estimated, so `leanseg fit` and sizes of `auto` are refused; {RECORDING}"
)
BFLOAT16 = "train.precision=auto is fp32 on every CPU"
SPEED = "a stand-in runs, which may be slower"

HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
_ALWAYS_CALLED = "_forward_hooks_always_called"
RANK_CHECK, CHANNEL_CHECK = "_check_input_dim", "_check_non_zero_input_channels"  # norms' methods

# fmt: off
PARTS = {
    # Whether anything else reads a tensor. Each stand-in says that something may.
    "tensor_use_count": Part(
        "torch:Tensor._use_count", OVERWRITING, probes.counts_tensor_users, lambda _: 0),
    "storage_use_count": Part(
        "torch._C:_storage_Use_Count", OVERWRITING,
        partial(probes.counts_storage_users, handle_of=attrgetter("_cdata")), lambda _: 0),
    "forward_grad_enabled": Part(
        "torch._C:_is_fwd_grad_enabled", OVERWRITING, probes.tells_function_forward, lambda: False),
    # Tensors
    "version_of": Part(
        "torch:Tensor._version", SAVINGS, probes.follows_changes, getter=attrgetter("_version")),
    "is_zero_tensor": Part(
        "torch:Tensor._is_zerotensor", SAVINGS,
        lambda part: probes.tells_zeros(part, torch._efficientzerotensor), lambda _: False),
    "FakeTensor": Part("torch._subclasses.fake_tensor:FakeTensor", SAVINGS, None, fallbacks.Absent),
    "assert_async": Part("torch:_assert_async", SAVINGS, probes.asserts),
    "copy_each": Part("torch:_foreach_copy_", SPEED, probes.copies_each, fallbacks.copy_each),
    # Autograd, dispatch and tracing
    "in_func_transform": Part(
        "torch._C:_are_functorch_transforms_active", SAVINGS, probes.tells_transforms,
        lambda: False),
    "dual_level": Part(
        "torch.autograd.forward_ad:_current_level", SAVINGS, probes.tells_dual_level,
        getter=lambda: forward_ad._current_level),
    "current_saved_tensor_hooks": Part(
        "torch._C:_autograd._top_saved_tensors_default_hooks", SAVINGS,
        probes.gives_saved_tensor_hooks, lambda _: None),
    "without_dispatch_modes": Part(
        "torch.utils._python_dispatch:_disable_current_modes", SAVINGS, probes.is_context,
        nullcontext),
    "outside_graph": Part(
        "torch._compile:_disable_dynamo", SPEED, probes.wraps, torch.compiler.disable),
    "export_flag": Part(
        "torch.compiler:_is_exporting_flag", SPEED,
        lambda _: "_is_exporting_flag" in torch.compiler.is_exporting.__code__.co_names),
    "schema_of": Part(
        "torch:ops.aten.add_.Tensor._schema", RECORDING, probes.tells_writes,
        getter=attrgetter("_schema")),
    "base_of": Part(
        "torch:Tensor._base", SAVINGS, probes.gives_bases, getter=attrgetter("_base")),
    "may_hook": Part(
        "torch._C:_autograd._saved_tensors_hooks_is_enabled", RECORDING, probes.gives_a_flag),
    "current_node": Part("torch._C:_current_autograd_node", RECORDING, lambda get: get() is None),
    "nodes_made": Part("torch.autograd:_get_sequence_nr", RECORDING, probes.counts_nodes),
    "dispatch_modes": Part(
        "torch._C:_len_torch_dispatch_stack", SPEED, lambda count: count() == 0, lambda: 2),
    "no_function_modes": Part(
        "torch._C:DisableTorchFunction", RECORDING, probes.bypasses_subclasses),
    "no_dispatch_modes": Part(
        "torch._C:_DisableTorchDispatch", SPEED, probes.is_context, nullcontext),
    "lazy_clone": Part(
        "torch:_lazy_clone", HANDING_OVER,
        lambda part: probes.notices_writes(part, vars(torch._C)["_is_cow_tensor"])),
    "saved_tensors_of": Part(
        "torch.autograd.graph:Node._raw_saved_self and its siblings", HANDING_OVER,
        probes.gives_saved_tensors, getter=fallbacks.saved_tensors_of),
    # Slow to try, so the meters do that at their first use.
    "TorchDispatchMode": Part(
        "torch.utils._python_dispatch:TorchDispatchMode", ESTIMATING, None, fallbacks.Absent),
    "fused_attention": Part("torch:_scaled_dot_product_flash_attention_for_cpu", ESTIMATING),
    "profiler_is_running": Part("torch._C:_autograd._profiler_enabled", MEASURING),
    "ProfilerEvent": Part("torch._C:_profiler._EventType", MEASURING),
    # Modules, loaders and processors
    "members": Part(
        "torch.nn:Module._parameters and _buffers", SPEED, probes.holds_members,
        getter=attrgetter("_parameters", "_buffers")),
    "hooks": Part(
        "torch.nn:Module._forward_hooks and its siblings", RECORDING, probes.holds_hooks,
        getter=attrgetter(*HOOK_TABLES, _ALWAYS_CALLED)),
    "rank_check": Part(f"torch.nn:BatchNorm2d.{RANK_CHECK}", REVERSION, probes.takes("input")),
    "channel_check": Part(
        f"torch.nn:SyncBatchNorm.{CHANNEL_CHECK}", REVERSION, probes.takes("input")),
    "SyncBatchNormFunction": Part(
        "torch.nn.modules._functions:SyncBatchNorm", SPEED, probes.takes_sync_arguments),
    "stop_workers": Part(
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers", SPEED,
        probes.takes(), methodcaller("__del__")),
    "cpu_has_bfloat16": Part(
        "torch.cpu:_is_avx512_bf16_supported", BFLOAT16, probes.gives_a_flag, lambda: False),
}
# fmt: on

_working = working(PARTS)
_parts = {key: part.stand_in for key, part in PARTS.items()} | _working
BROKEN = {part.name: part.cost for key, part in PARTS.items() if key not in _working}
if BROKEN:
    warn_of(BROKEN.items())

# The gates. They never change, so torch.compile takes them as constants.
LOST = frozenset(BROKEN.values())
CAN_SAVE = SAVINGS not in LOST
CAN_REVERT = REVERSION not in LOST
CAN_RECORD = CAN_SAVE and not LOST & {RECORDING, ESTIMATING}
CAN_HAND_OVER = CAN_SAVE and HANDING_OVER not in LOST

# Tensors
base_of: Callable[[Tensor], Tensor | None] = _parts["base_of"]  # of a view
is_unwritten: Callable[[Tensor], bool] = getattr(torch._C, "_is_cow_tensor", bool)
is_zero_tensor: Callable[[Tensor], bool] = _parts["is_zero_tensor"]  # autograd's, without memory
version_of: Callable[[Tensor], int] = _parts["version_of"]  # raised by each in-place change
tensor_use_count: Callable[[Tensor], int] = _parts["tensor_use_count"]
storage_use_count: Callable[[int], int] = _parts["storage_use_count"]  # takes a `storage_handle`
storage_handle: Callable[[torch.UntypedStorage], int] = (
    attrgetter("_cdata") if "storage_use_count" in _working else id
)
assert_async = _parts["assert_async"]
copy_each = _parts["copy_each"]  # (targets, sources)

# Autograd, dispatch and tracing
forward_grad_enabled: Callable[[], bool] = _parts["forward_grad_enabled"]
in_func_transform: Callable[[], bool] = _parts["in_func_transform"]
current_saved_tensor_hooks = partial(_parts["current_saved_tensor_hooks"], False)
without_dispatch_modes = _parts["without_dispatch_modes"]
may_hook_saved_tensors: Callable[[], bool] = _parts["may_hook"]
current_node: Callable[[], Any] = _parts["current_node"]  # whose backward is running
nodes_made: Callable[[], int] = _parts["nodes_made"]  # by this thread, in autograd's graphs
saved_tensors_of: Callable[[Any], list[Any]] = _parts["saved_tensors_of"]  # a node's own handles
dispatch_modes: Callable[[], int] = _parts["dispatch_modes"]  # how many are active
no_function_modes, no_dispatch_modes = _parts["no_function_modes"], _parts["no_dispatch_modes"]
outside_graph = _parts["outside_graph"]  # torch.compiler.disable, with a lazy compiler import
schema_of = _parts["schema_of"]  # of an operator that a dispatch mode is given
fused_attention = _parts["fused_attention"]
profiler_is_running = _parts["profiler_is_running"]
ProfilerEvent = _parts["ProfilerEvent"]
_tracker = ModuleTracker()

# Modules, loaders and processors
SyncBatchNormFunction = _parts["SyncBatchNormFunction"]  # or None
stop_workers: Callable[[Any], None] = _parts["stop_workers"]  # of a loader's iterator
cpu_has_bfloat16: Callable[[], bool] = _parts["cpu_has_bfloat16"]
_HAS_MEMBERS = "members" in _working
_HAS_EXPORT_FLAG = "export_flag" in _working

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.nn.modules import batchnorm
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    NormBase = batchnorm._NormBase
    BatchNorm = batchnorm._BatchNorm
else:
    FakeTensor, TorchDispatchMode = _parts["FakeTensor"], _parts["TorchDispatchMode"]
    NormBase = fallbacks.common_base(nn.BatchNorm2d, nn.InstanceNorm2d)
    BatchNorm = fallbacks.common_base(nn.BatchNorm2d, nn.SyncBatchNorm)


def needs_stock_operators() -> bool:
    """Also under torch.func and forward-mode AD, for which our own operators have no rules."""
    return not CAN_SAVE or in_func_transform() or forward_ad._current_level >= 0


def may_have_tangents() -> bool:
    return not CAN_SAVE or forward_ad._current_level >= 0


def watch_writes(tensor: Tensor) -> None:
    """Makes `is_unwritten(tensor)` true until any code asks for the memory in order to write.

    The storage becomes copy-on-write. Its only copy is gone at once, so nothing is ever copied.
    """
    with no_dispatch_modes():  # a memory meter would count the copy
        _parts["lazy_clone"](tensor)


def in_backward() -> bool:
    """Asks a public class, since no probe may run backward."""
    return bool(_tracker.is_bw)


def in_export() -> bool:
    """torch.compiler.is_exporting() is true under torch.compile too, in torch 2.11."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def profiler_roots(profile: Any) -> Any:
    return profile.kineto_results.experimental_event_tree()


def parameters_and_buffers(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    if not _HAS_MEMBERS:
        return fallbacks.parameters_and_buffers(module)
    return module._parameters, module._buffers


def has_forward_hook(module: nn.Module, hook: object) -> bool:
    """Whether a function is among the hooks before or after a module's forward."""
    return any(hook in getattr(module, name, {}).values() for name in HOOK_TABLES)


def remove_forward_hook(module: nn.Module, hook: object) -> None:
    """Removes a hook whose handle is lost, as it is in a copy or a pickle."""
    for table in (getattr(module, name, {}) for name in HOOK_TABLES):
        for key in [key for key, each in table.items() if each is hook]:
            del table[key]
            getattr(module, _ALWAYS_CALLED, {}).pop(key, None)
