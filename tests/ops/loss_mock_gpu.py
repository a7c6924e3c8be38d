"""Compiles the loss's Triton kernel through its real launch code, against a mock CUDA driver.

Triton cannot compile in a process that has used its interpreter, so the tests run this file.
"""

import json
import re
import sys

import torch
import triton

from leanseg.ops.kernels.loss.cells import loss_kernel
from leanseg.ops.loss.backends import triton_backend as loss_triton
from leanseg.ops.loss.backends.interface import Call, Focus, working_dtype
from tests.ops.triton_mock_gpu import MockDriver, read_binary


def launch(task, classes, dtype, shape=(8, 96, 96), layout=torch.channels_last, device=0):
    """The tensors have no values, so any read by the host would raise."""
    torch.Tensor.get_device = lambda _: device
    batch, height, width = shape
    logits = torch.empty(batch, classes, height, width, dtype=getattr(torch, dtype), device="meta")
    logits = logits.contiguous(memory_format=layout)
    labels = logits.new_empty(batch, 8 * height, 8 * width, dtype=torch.uint8)
    gradient = torch.empty_like(logits, dtype=working_dtype(logits))
    rest = {"argmax": (), "dice_sums": (255,)}.get(task, (255, gradient[0, :, 0, :3], gradient))
    # Other numbers for each shape, which must not compile it again.
    focus = [Focus(float(batch), 1 / width)] if task == "focal" else []
    loss_triton.run(Call(task, logits, labels, *rest, *focus))


def compile_cases(cases):
    architectures = sorted({case[0] for case in cases})
    driver = MockDriver(architectures)
    triton.runtime.driver.set_active(driver)
    results = []
    for architecture, *case in cases:
        driver.set_current_device(architectures.index(architecture))
        before = len(driver.binaries)
        launch(*case, device=driver.current)
        launch(*case, shape=(1, 1, 33), layout=torch.contiguous_format, device=driver.current)
        kernel = list(loss_kernel.device_caches[driver.current][0].values())[-1]
        loops = kernel.asm["ttgir"].partition("scf.while")[2].rpartition("scf.yield")[0]
        assert loops
        results.append(
            {
                "binaries": len(driver.binaries) - before,
                "target": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
                "atomics": len(re.findall(r"\b(?:atom|red)\.", kernel.asm["ptx"])),
                "conversions": loops.count("convert_layout"),
                **read_binary(kernel.asm["cubin"]),
            }
        )
    return results


if __name__ == "__main__":
    print(json.dumps(compile_cases(json.loads(sys.argv[1]))))
