"""Chooses the device, the precision and the layer's back end."""

import os

import torch

from leanseg.config.schema import Config
from leanseg.engine.gpu import require_usable
from leanseg.errors import UserError
from leanseg.ops.abn.backends import backend_name
from leanseg.ops.runtime.torch_private import CAN_SAVE, cpu_has_bfloat16

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def pick_device(cfg: Config) -> torch.device:
    """Settles train.device. Under torchrun, each rank of a machine gets its own GPU."""
    if cfg.train.device == "cpu" or (cfg.train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("train.device=cuda, but PyTorch sees no GPU. Use train.device=cpu.")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"There are more ranks than GPUs here: use --nproc-per-node {count}.")
    require_usable(device := torch.device("cuda", index))
    return device


def pick_precision(cfg: Config, device: torch.device) -> str:
    """Settles train.precision=auto."""
    return quickest_precision(device) if cfg.train.precision == "auto" else cfg.train.precision


def quickest_precision(device: torch.device) -> str:
    """Emulated bfloat16 is slower than float32, so it is left out."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Processors with AMX have the AVX-512 instructions too.
    native = torch.backends.mkldnn.is_available() and cpu_has_bfloat16()
    return "bf16" if native else "fp32"


def inference_dtype(dtype: torch.dtype) -> torch.dtype:
    """Leaves float16 out of validation and prediction, where an overflow could not be skipped."""
    return torch.float32 if dtype is torch.float16 else dtype


def layer_backend(cfg: Config) -> str:
    """Names the back end that runs the norms, or "standard" for PyTorch's own operators."""
    if not CAN_SAVE:
        return "standard"
    try:
        return backend_name(pick_device(cfg)) if cfg.bn.name.startswith("inplace") else "standard"
    except (ValueError, RuntimeError) as error:
        if not os.environ.get("LEANSEG_BACKEND"):
            raise
        raise UserError(str(error)) from None
