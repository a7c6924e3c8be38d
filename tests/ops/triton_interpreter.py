"""Additions to Triton's interpreter: speed-ups, and a checker for what it would let pass."""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter

from leanseg.ops.abn.backends import triton_backend, triton_plan
from leanseg.ops.runtime.triton_launch import Launch


def skip_repeated_patching():
    """The interpreter patches the whole language again at each inner call: half of its time."""
    function = interpreter.InterpretedFunction
    run, call, patched = function.run, function.__call__, set()

    def launch(self, *arguments, **options):
        patched.clear()
        return run(self, *arguments, **options)

    def inner_call(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    function.run, function.__call__ = launch, inner_call


def skip_unused_overflow_checks():
    """A fifth of the rest of its time, for assertions that it drops unless it is debugging."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def use_gpu_tiles(monkeypatch):
    """Those of a single multiprocessor, in place of the interpreter's few large ones."""
    monkeypatch.setattr(triton_plan, "machine_of", lambda _: triton_plan.Machine(1, True))
    for name in ("_launches", "_table_launch"):  # which remember their plans
        monkeypatch.setattr(triton_backend, name, getattr(triton_backend, name).__wrapped__)


def check_memory_accesses(monkeypatch):
    """Makes a launch fail on a stray access, a race between programs, or a false alignment hint.

    Returns a list that gets each launch's kernel name and number of programs.
    """
    builder, launches, spans, loads, stores = interpreter.interpreter_builder, [], [], [], []

    def note(log, pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data.astype(np.int64)
        inside = ~live
        for start, end in spans:
            inside |= (addresses >= start) & (addresses + size <= end)
        assert inside.all(), "an access outside every tensor"
        if "tt.divisibility" in pointers.attr:  # a GPU moves these as vectors, one mask bit each
            vectors, used = addresses.reshape(-1, 16 // size), live.reshape(-1, 16 // size)
            assert (used == used[:, :1]).all(), "a mask that cuts a vector"
            wanted = vectors[:, :1] // 16 * 16 + size * np.arange(16 // size)
            assert (vectors == wanted)[used].all(), "a vector that is not aligned and contiguous"
        log.append(np.stack(np.broadcast_arrays(addresses[live], builder.grid_idx[0])))

    def launch(self, *tensors):
        given = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in given]
        loads.clear(), stores.clear()
        real_launch(self, *tensors)
        launches.append((self.kernel.__name__, self.programs))
        written, writer = np.concatenate(stores, 1)
        read, reader = np.concatenate(loads, 1)
        assert len(np.unique(written)) == len(written), "an address written twice"
        order = written.argsort()
        nearest = order[np.searchsorted(written[order], read).clip(max=len(order) - 1)]
        racing = (written[nearest] == read) & (writer[nearest] != reader)
        assert not racing.any(), "one program reads what another writes"

    def load(pointers, mask, *rest):
        note(loads, pointers, mask)
        return real_load(pointers, mask, *rest)

    def store(pointers, value, mask, *rest):
        note(stores, pointers, mask)
        return real_store(pointers, value, mask, *rest)

    real_launch = Launch.__call__
    real_load, real_store = builder.create_masked_load, builder.create_masked_store
    monkeypatch.setattr(Launch, "__call__", launch)
    monkeypatch.setattr(builder, "create_masked_load", load)
    monkeypatch.setattr(builder, "create_masked_store", store)
    return launches
