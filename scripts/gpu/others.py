"""Runs the GPU check's `others` part: what training on CamVid leaves out, each against stock.

python -m scripts.gpu.others cuda
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import rasterio
import torch
import torch.distributed as dist
from torch import Tensor

from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.training.step import TrainStep
from leanseg.ops import convert, recomputing
from scripts.benchmarks.map import write_map, write_model
from scripts.benchmarks.shared.commands import quietly
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step

NETWORKS = [
    Setting("deeplab_plus", "resnet18", stride=16),
    Setting("unet", "dinov2_small", stride=16),
    Setting("deeplab_plus", "timm:efficientnet_b0", stride=16),
    Setting("smp:Unet", "timm:resnet18", stride=16),
]
SIDE = 64
Finding = tuple[str, bool]  # what was measured, and whether it is right


def _flat(model: torch.nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten().double() for p in model.parameters() if p.grad is not None])


def _judged(title: str, ours: Tensor, stock: Tensor, exact: Tensor) -> Finding:
    """Rounding sets any two runs apart, so each is compared with one in a higher precision."""
    error, usual = (float((each - exact).norm() / exact.norm()) for each in (ours, stock))
    return f"{title}: error {error:.1e}, stock's {usual:.1e}", error < 3 * usual + 0.02


def converted(device: torch.device) -> Iterator[Finding]:
    """Checks `convert` and `recomputing` on torchvision's ResNet, alone and under DDP."""
    from torchvision.models import resnet18

    def gradient(dtype: torch.dtype, change: Callable[..., object], level: str = "") -> Tensor:
        torch.manual_seed(0)
        model, x = resnet18().to(device, dtype), torch.randn(4, 3, SIDE, SIDE).to(device, dtype)
        network = change(model)
        assert isinstance(network, torch.nn.Module)
        run = recomputing(model, level)(network) if level else network
        run(x).square().mean().backward()
        return _flat(model)

    def in_ddp(model: torch.nn.Module) -> torch.nn.Module:
        return torch.nn.parallel.DistributedDataParallel(convert(model))

    exact, stock = (gradient(dtype, lambda model: model) for dtype in (torch.double, torch.float))
    for level in ("", "light", "max"):
        yield _judged(f"convert {level}", gradient(torch.float, convert, level), stock, exact)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    yield _judged(f"{backend} with one rank", gradient(torch.float, in_ddp), stock, exact)
    dist.destroy_process_group()


def trained(device: torch.device) -> Iterator[Finding]:
    """Checks a training step of each kind of network, in float16 on a GPU."""

    def gradient(setting: Setting, arm: str, dtype: torch.dtype) -> Tensor:
        step: TrainStep = build_step(setting, RIVALS[arm], device)
        for module in step.model.modules():
            vars(module)["dropout"] = 0  # a GPU draws other numbers for each dtype
        step.dtype = dtype
        step.loss_scale.fill_(1)
        step.forward_backward([noise_batch(4, (SIDE, SIDE), setting.classes)])
        return _flat(step.model)

    half = torch.float16 if device.type == "cuda" else torch.bfloat16
    for setting in NETWORKS:
        exact, stock = (gradient(setting, "stock", dtype) for dtype in (torch.float, half))
        for arm in ("inplace", "max"):
            title = f"{setting.model} on {setting.backbone}, {arm}, {half}"
            yield _judged(title, gradient(setting, arm, half), stock, exact)


def predicted(device: torch.device) -> Iterator[Finding]:
    """Checks a map in tiles against the CPU's mask in float32."""

    def mask(folder: Path, device: str, precision: str) -> Tensor:
        out = Path(tempfile.mkdtemp(dir=folder))
        words = f"weights={folder}", f"input={folder / 'map.tif'}", f"out={out}", "predict.tile=256"
        settings = f"train.device={device}", f"train.precision={precision}"
        quietly("predict", *words, "predict.format=geotiff", *settings)
        with rasterio.open(out / "map.tif") as file:
            return torch.from_numpy(file.read())

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model.safetensors"), 5)
        write_map(Path(folder, "map.tif"), 700, 600)
        on = partial(mask, Path(folder))
        expected = on("cpu", "fp32")
        for precision, least in (("fp32", 0.999), ("auto", 0.95)):
            equal = float((on(device.type, precision) == expected).double().mean())
            yield f"a map in {precision}: {equal:.2%} of its pixels are the CPU's", equal >= least


def main(device: torch.device) -> int:
    wrong = 0
    for part in (converted, trained, predicted):
        for text, is_right in part(device):
            print(text if is_right else f"WRONG: {text}", flush=True)
            wrong += not is_right
    return min(wrong, 1)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1])))
