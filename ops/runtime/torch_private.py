"""Every private part of torch that leanseg uses, under a plain name. A new torch may change them.

So each is looked up and probed at import. One that fails gets a stand-in or closes a gate, and one
warning says what is lost. Results stay right.

C functions are bound and not wrapped, because the layer calls several of them in every pass.

A part that is too costly to call at import is checked by name or signature, and each memory meter
on a known allocation at its first use. To use another private part, `find` it here with what its
loss costs: the tests then remove it, and compare results with float64 stock operators.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

from leanseg.ops.runtime import lookup, probes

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

PARTS: dict[str, str | None] = {}  # the path of each, with its cost if it is broken
find = partial(lookup.find, PARTS)


class _Absent:
    """Stands in for a missing class. Nothing is an instance of it."""


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


# fmt: off
# Whether anything else reads a tensor. Each stand-in says that something may.
tensor_use_count: Callable[[Tensor], int] = find(
    "torch:Tensor._use_count", OVERWRITING, probes.counts_tensor_users, lambda _: 0)
storage_use_count: Callable[[int], int] = find(  # takes a `storage_handle`
    "torch._C:_storage_Use_Count", OVERWRITING, probes.counts_storage_users, lambda _: 0)
storage_handle: Callable[[torch.UntypedStorage], int] = (
    id if PARTS["torch._C:_storage_Use_Count"] else attrgetter("_cdata"))
forward_grad_enabled: Callable[[], bool] = find(
    "torch._C:_is_fwd_grad_enabled", OVERWRITING, probes.tells_function_forward, lambda: False)

# Tensors
base_of: Callable[[Tensor], Tensor | None] = find(  # of a view
    "torch:Tensor._base", SAVINGS, probes.gives_bases, getter=attrgetter("_base"))
version_of: Callable[[Tensor], int] = find(  # raised by each in-place change
    "torch:Tensor._version", SAVINGS, probes.follows_changes, getter=attrgetter("_version"))
is_zero_tensor: Callable[[Tensor], bool] = find(  # autograd's, without memory
    "torch:Tensor._is_zerotensor", SAVINGS,
    lambda part: probes.tells_zeros(torch._efficientzerotensor, part), lambda _: False)
is_unwritten: Callable[[Tensor], bool] = getattr(torch._C, "_is_cow_tensor", bool)
_lazy_clone = find("torch:_lazy_clone", HANDING_OVER, partial(probes.notices_writes, is_unwritten))
assert_async = find("torch:_assert_async", SAVINGS, probes.asserts)
copy_each = find("torch:_foreach_copy_", SPEED, probes.copies_each, _copy_in_turn)

# Autograd, dispatch and tracing
in_func_transform: Callable[[], bool] = find(
    "torch._C:_are_functorch_transforms_active", SAVINGS, probes.tells_transforms, lambda: False)
find("torch.autograd.forward_ad:_current_level", SAVINGS, probes.tells_dual_level,
     getter=lambda: forward_ad._current_level)
_top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks", SAVINGS,
                  probes.gives_saved_tensor_hooks, lambda _: None)
current_saved_tensor_hooks = partial(_top_hooks, False)
may_hook_saved_tensors: Callable[[], bool] = find(
    "torch._C:_autograd._saved_tensors_hooks_is_enabled", RECORDING, probes.gives_a_flag)
saved_tensors_of: Callable[[Any], list[Any]] = find(
    "torch.autograd.graph:Node._raw_saved_self and its siblings", HANDING_OVER,
    probes.gives_saved_tensors, getter=lookup.saved_tensors_of)
current_node: Callable[[], Any] = find(  # whose backward is running
    "torch._C:_current_autograd_node", RECORDING, lambda get: get() is None)
nodes_made: Callable[[], int] = find(  # by this thread, in autograd's graphs
    "torch.autograd:_get_sequence_nr", RECORDING, probes.counts_nodes)
schema_of = find(  # of an operator that a dispatch mode is given
    "torch:ops.aten.add_.Tensor._schema", RECORDING, probes.tells_writes,
    getter=attrgetter("_schema"))
dispatch_modes: Callable[[], int] = find(  # how many are active
    "torch._C:_len_torch_dispatch_stack", SPEED, lambda count: count() == 0, lambda: 2)
without_dispatch_modes = find(
    "torch.utils._python_dispatch:_disable_current_modes", SAVINGS, probes.is_context, nullcontext)
no_dispatch_modes = find("torch._C:_DisableTorchDispatch", SPEED, probes.is_context, nullcontext)
no_function_modes = find("torch._C:DisableTorchFunction", RECORDING, probes.bypasses_subclasses)
outside_graph = find(  # torch.compiler.disable, with a lazy compiler import
    "torch._compile:_disable_dynamo", SPEED, probes.wraps, torch.compiler.disable)
_HAS_EXPORT_FLAG = find(
    "torch.compiler:_is_exporting_flag", SPEED,
    lambda _: "_is_exporting_flag" in torch.compiler.is_exporting.__code__.co_names) is not None

# Slow to try, so the meters do that at their first use.
fused_attention = find("torch:_scaled_dot_product_flash_attention_for_cpu", ESTIMATING)
profiler_is_running = find("torch._C:_autograd._profiler_enabled", MEASURING)
ProfilerEvent = find("torch._C:_profiler._EventType", MEASURING)

# oneDNN's convolution for inference. A probe would start its threads.
pack_weight = find("torch:ops.mkldnn._reorder_convolution_weight", SPEED, callable)
fused_convolution = find("torch:ops.mkldnn._convolution_pointwise", SPEED, callable)

# Modules, loaders and processors
_HAS_MEMBERS = find("torch.nn:Module._parameters and _buffers", SPEED, probes.holds_members,
                    getter=attrgetter("_parameters", "_buffers")) is not None
find("torch.nn:Module._forward_hooks and its siblings", RECORDING, probes.holds_hooks,
     getter=attrgetter(*HOOK_TABLES, _ALWAYS_CALLED))
find(f"torch.nn:BatchNorm2d.{RANK_CHECK}", REVERSION, probes.takes("input"))
find(f"torch.nn:SyncBatchNorm.{CHANNEL_CHECK}", REVERSION, probes.takes("input"))
SyncBatchNormFunction = find(  # or None
    "torch.nn.modules._functions:SyncBatchNorm", SPEED, probes.takes_sync_arguments)
stop_workers: Callable[[Any], None] = find(  # of a loader's iterator
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers", SPEED,
    probes.takes(), methodcaller("__del__"))
cpu_has_bfloat16: Callable[[], bool] = find(
    "torch.cpu:_is_avx512_bf16_supported", BFLOAT16, probes.gives_a_flag, lambda: False)

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.nn.modules import batchnorm
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    NormBase = batchnorm._NormBase
    BatchNorm = batchnorm._BatchNorm
else:
    FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor", SAVINGS, None, _Absent)
    TorchDispatchMode = find(
        "torch.utils._python_dispatch:TorchDispatchMode", ESTIMATING, None, _Absent)
    NormBase = lookup.common_base(nn.BatchNorm2d, nn.InstanceNorm2d)
    BatchNorm = lookup.common_base(nn.BatchNorm2d, nn.SyncBatchNorm)
# fmt: on

BROKEN = {path: cost for path, cost in PARTS.items() if cost}
if BROKEN:
    lookup.warn_of(BROKEN.items())

# The gates. They never change, so torch.compile takes them as constants.
LOST = frozenset(BROKEN.values())
CAN_SAVE = SAVINGS not in LOST
CAN_REVERT = REVERSION not in LOST
CAN_RECORD = CAN_SAVE and not LOST & {RECORDING, ESTIMATING}
CAN_HAND_OVER = CAN_SAVE and HANDING_OVER not in LOST

_tracker = ModuleTracker()


def needs_stock_operators() -> bool:
    """Whether our operators cannot run. They have no rules for torch.func or forward-mode AD."""
    return not CAN_SAVE or in_func_transform() or forward_ad._current_level >= 0


def packs(dtype: torch.dtype) -> bool:
    """Whether `fused_convolution` runs on this CPU in this dtype."""
    is_native = dtype is torch.float32 or (dtype is torch.bfloat16 and cpu_has_bfloat16())
    return bool(pack_weight and fused_convolution and is_native)


def watch_writes(tensor: Tensor) -> None:
    """Makes `is_unwritten(tensor)` true until any code asks for the memory in order to write.

    The storage becomes copy-on-write. Its only copy is gone at once, so nothing is ever copied.
    """
    with no_dispatch_modes():  # a memory meter would count the copy
        _lazy_clone(tensor)


def in_backward() -> bool:
    """Whether backward is running. It asks a public class, since no probe may run backward."""
    return bool(_tracker.is_bw)


def in_export() -> bool:
    """Whether torch.export is tracing. In torch 2.11, its public flag covers torch.compile too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def profiler_roots(profile: Any) -> Any:
    return profile.kineto_results.experimental_event_tree()


def parameters_and_buffers(norm: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A norm's own tables of tensors, which are faster to read than its attributes."""
    if _HAS_MEMBERS:
        return norm._parameters, norm._buffers
    names = "running_mean", "running_var", "num_batches_tracked"
    return {}, {name: getattr(norm, name) for name in names}


def has_forward_hook(module: nn.Module, hook: object) -> bool:
    """Whether a function is among the hooks before or after a module's forward."""
    return any(hook in getattr(module, name, {}).values() for name in HOOK_TABLES)


def remove_forward_hook(module: nn.Module, hook: object) -> None:
    """Removes a hook whose handle is lost, as it is in a copy or a pickle."""
    for table in (getattr(module, name, {}) for name in HOOK_TABLES):
        for key in [key for key, each in table.items() if each is hook]:
            del table[key]
            getattr(module, _ALWAYS_CALLED, {}).pop(key, None)
