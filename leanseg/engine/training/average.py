"""An exponential moving average of the weights, which validation scores in their place."""

import torch
from torch import Tensor, nn

WARM_UP = 10  # after n updates the decay is at most (1 + n) / (WARM_UP + n)
SMALL = 1 << 16  # values. Smaller tensors are updated as one, which saves a launch for each


class Average:
    """A moving average of the parameters and buffers in `names`, from their present values."""

    def __init__(self, model: nn.Module, names: list[str], decay: float) -> None:
        self.decay = decay
        self.updates = torch.zeros((), dtype=torch.int64, device=next(model.parameters()).device)
        # Looked up at each use, since a user's module may assign a new tensor to its buffer.
        paths = {name: name.rpartition(".") for name in names}
        self._places = {name: (model.get_submodule(p[0]), p[2]) for name, p in paths.items()}
        live = {name: self._live(name) for name in names}
        small = {n: t for n, t in live.items() if t.numel() < SMALL and t.dtype == torch.float32}
        self._small, self._large = list(small), [name for name in live if name not in small]
        self.tensors = {name: live[name].clone() for name in self._large}
        if small:
            self._joint = torch.cat([tensor.reshape(-1) for tensor in small.values()])
            parts = self._joint.split([tensor.numel() for tensor in small.values()])
            self.tensors |= {n: p.view_as(small[n]) for n, p in zip(small, parts, strict=True)}

    def update(self, skipped: Tensor) -> None:
        """Takes in a step. A skipped one left the model finite, so a share of 0 changes nothing."""
        share = ((WARM_UP - 1) / (WARM_UP + self.updates)).clamp(min=1 - self.decay) * ~skipped
        self.updates += ~skipped
        for name in self._large:
            self.tensors[name].lerp_(self._live(name), share.to(self.tensors[name].dtype))
        if self._small:
            self._joint.lerp_(torch.cat([self._live(n).reshape(-1) for n in self._small]), share)

    def copy_to_model(self) -> None:
        for name, tensor in self.tensors.items():
            self._live(name).copy_(tensor)

    def _live(self, name: str) -> Tensor:
        tensor: Tensor = getattr(*self._places[name])
        return tensor.detach()
