"""Runs the real launch code and the real compiler against a mock CUDA driver.

Tensors are on the meta device, so any size is free. Triton cannot compile in a process that has
used its interpreter, so the tests run this file: `python -m tests.ops.triton_mock_gpu JOB ARG...`
prints the job's result as JSON.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from leanseg.ops.abn.activation import resolve_activation, statistics_dtype
from leanseg.ops.abn.backends import triton_backend, triton_plan
from leanseg.ops.abn.backends.interface import Backward, Forward, Norm
from leanseg.ops.abn.layout import Geometry
from scripts.gpu.idle_driver import IdleDriver

H100 = triton_plan.Machine(multiprocessors=132)


def target_of(architecture):
    """A number is NVIDIA's, and a name AMD's."""
    if isinstance(architecture, int):
        return GPUTarget("cuda", architecture, 32)
    return GPUTarget("hip", architecture, 64)


class MockDriver(IdleDriver):
    """Notes each launch."""

    def __init__(self, architectures):
        super().__init__([target_of(each) for each in architectures])
        self.launches = []

    def compiled(self, launch):
        """The kernel that a noted launch ran."""
        kernels = (each for each in gc.get_objects() if type(each) is CompiledKernel)
        return next(each for each in kernels if each.function == launch["binary"])

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, _packed, _about, _enter, _exit, *arguments):
            assert len(arguments) == len(source.signature)
            numbers = {
                name: [kind, value]
                for (name, kind), value in zip(source.signature.items(), arguments, strict=True)
                if kind[0] in "if"
            }
            self.launches.append(
                {
                    "kernel": metadata.name,
                    "grid": [x, y, z],
                    "device": self.current,
                    "loaded_on": self.binaries[function][0],
                    "stream": stream,
                    "binary": function,
                    "numbers": numbers,
                }
            )

        return launch


def install(architectures):
    driver = MockDriver(architectures)
    triton.runtime.driver.set_active(driver)
    gc.freeze()  # `compiled` then has few objects to look through
    return driver


def run_layer(driver, geometry, dtype, name="relu", residual=False, device=0, **options):
    """One forward and backward pass on mock GPU `device`. Returns its launches."""
    triton_backend._index = lambda _: device
    triton_backend._launches.cache_clear()
    triton_backend._table_launch.cache_clear()
    geometry, dtype = Geometry(*geometry), getattr(torch, dtype)
    training, recording = options.get("training", True), options.get("recording", True)
    offset = int(options.get("misaligned", False))
    size = geometry.outer * geometry.channels * geometry.inner
    x = torch.empty(size + offset, dtype=dtype, device="meta")[offset:]
    r = x if residual else None
    state = torch.empty(geometry.channels, dtype=statistics_dtype(dtype), device="meta")
    batches = torch.empty((), dtype=torch.int64, device="meta") if training else None
    norm = Norm(state, state, state, state, batches, 0.1, 1e-5, training)
    activation = resolve_activation(name, 0.01, dtype)

    driver.launches = []
    partials = triton_backend.statistics(x, geometry, activation) if training else None
    table = triton_backend.channel_table(partials, norm, activation)
    triton_backend.apply(Forward(x, r, table, geometry, activation), x)
    if recording:
        tensors = (None, x) if options.get("inverts") else (x, r)
        call = Backward(x, *tensors, table, geometry, activation)
        sums = triton_backend.gradient_sums(call, training)
        triton_backend.input_gradient(call, sums if training else None, x, r)
    return driver.launches


def dump(tool, option, cubin):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([tool.path, option, path], text=True)


def read_binary(cubin):
    """The registers, stack and local memory that the machine code uses."""
    usage = dump(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage", cubin)
    return {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


def waits_between_loads(cubin):
    """Whether some loop uses a 128-bit load's result before it has issued its last such load."""
    sass = dump(triton.knobs.nvidia.nvdisasm, "--print-code", cubin)
    loops = re.findall(r"^(?=(\.L_x_\d+):(.*?)BRA `\(\1\))", sass, re.DOTALL | re.MULTILINE)
    bodies = [body for _, body in loops if "LDG.E.128" in body]
    assert bodies, "no loop with a 128-bit load"
    for body in bodies:
        loading = set()
        for line in body[: body.rindex("LDG.E.128")].splitlines():
            registers = [int(number) for number in re.findall(r"\bR(\d+)", line)]
            if loading & set(registers):
                return True
            if "LDG.E.128" in line:
                loading |= set(range(registers[0], registers[0] + 4))
    return False


def accesses(ptx):
    """How many global loads and stores there are of each width, such as {"ld128": 4}."""
    found = re.findall(r"\b(ld|st)\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    return Counter(f"{kind}{int(vector or 1) * int(bits)}" for kind, vector, bits in found)


def compile_cases(architectures, cases):
    """For each architecture and case, what each of its kernels compiled to."""
    driver = install(architectures)
    results = []
    for device, architecture in enumerate(architectures):
        for case in cases[device]:
            for launch in run_layer(driver, device=device, **case):
                kernel = driver.compiled(launch)
                ptx, cubin = kernel.asm["ptx"], kernel.asm["cubin"]
                scheduled = case.get("check_schedule") and "ld128" in accesses(ptx)
                results.append(
                    {
                        "architecture": architecture,
                        "case": case,
                        "kernel": launch["kernel"],
                        "accesses": accesses(ptx),
                        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
                        "waits": waits_between_loads(cubin) if scheduled else None,
                        **read_binary(cubin),
                    }
                )
    return results


def compile_for_amd(architectures, cases):
    """The layer's kernels in each case, and the loss's."""
    from tests.ops.loss_mock_gpu import launch as launch_loss

    driver, results = install(architectures), []
    for device, case in enumerate(cases):
        run_layer(driver, device=device, **case)
        launch_loss("cross_entropy", 19, case["dtype"], device=device)
        for launch in driver.launches:
            kernel = driver.compiled(launch)
            code = kernel.asm["amdgcn"]
            results.append(
                {
                    "kernel": launch["kernel"],
                    "target": re.search(r'amdgcn_target "[\w-]*-(gfx\w+)', code)[1],
                    "threads": kernel.metadata.num_warps * kernel.metadata.warp_size,
                    "spills": int(re.search(r"vgpr_spill_count: (\d+)", code)[1]),
                    "atomics": code.count("_atomic_"),
                    "wide_loads": code.count("_load_dwordx4 v"),
                }
            )
    return results


def launch_cases(cases):
    """Each case's launches on a machine with two GPUs, and the current device afterwards."""
    driver = install([90, 90])
    return [{"launches": run_layer(driver, **case), "after": driver.current} for case in cases]


def in_subprocess(job, *arguments):
    cache = Path(os.environ["LEANSEG_CACHE"], "triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.ops.triton_mock_gpu", job, *map(json.dumps, arguments)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    job = {"compile": compile_cases, "amd": compile_for_amd, "launch": launch_cases}[sys.argv[1]]
    print(json.dumps(job(*map(json.loads, sys.argv[2:]))))
