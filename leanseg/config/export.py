"""The keys of `leanseg export`."""

from dataclasses import dataclass


@dataclass
class ExportConfig:
    onnx: bool = True  # false writes the state dict alone, which needs no extra packages
