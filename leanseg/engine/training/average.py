"""An exponential moving average of the weights, which validation scores in their place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

WARM_UP = 10  # after n updates the decay is at most (1 + n) / (WARM_UP + n)
SMALL = 1 << 16  # values. Smaller tensors are updated as one, which saves a launch for each


class Average:
    """A moving average of the parameters and buffers in `names`, from their present values."""

    def __init__(self, model: nn.Module, names: Iterable[str], decay: float) -> None:
        self.decay = decay
        device = next(model.parameters()).device
        self.updates = torch.zeros((), dtype=torch.int64, device=device)
        # Looked up at each use, since a user's module may assign a new tensor to its buffer.
        paths = {name: name.rpartition(".") for name in names}
        self._places = {name: (model.get_submodule(p[0]), p[2]) for name, p in paths.items()}
        live = {name: self._live(name).detach() for name in paths}
        small = {n: t for n, t in live.items() if t.numel() < SMALL and t.dtype == torch.float32}
        self._small, self._large = list(small), [name for name in live if name not in small]
        self.tensors = {name: live[name].clone() for name in self._large}
        if small:
            self._joint = torch.cat([tensor.reshape(-1) for tensor in small.values()])
            parts = self._joint.split([tensor.numel() for tensor in small.values()])
            self.tensors |= {
                n: part.view_as(small[n]) for n, part in zip(small, parts, strict=True)
            }

    @torch.no_grad()
    def update(self, skipped: Tensor) -> None:
        """After a step. A skipped one left the model finite, so a share of 0 changes nothing."""
        share = ((WARM_UP - 1) / (WARM_UP + self.updates)).clamp(min=1 - self.decay) * ~skipped
        self.updates += ~skipped
        for name in self._large:
            average = self.tensors[name]
            average.lerp_(self._live(name), share.to(average.dtype))
        if self._small:
            live = torch.cat([self._live(name).reshape(-1) for name in self._small])
            self._joint.lerp_(live, share)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """The model and the average trade values for this block, which needs no third copy."""
        self._swap(self.tensors)
        try:
            yield
        finally:
            self._swap(reversed(self.tensors))  # exact even where two tensors share their memory

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self.tensors, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(state["tensors"][name])
        self.updates.copy_(state["updates"])

    def _live(self, name: str) -> Tensor:
        tensor: Tensor = getattr(*self._places[name])
        return tensor

    @torch.no_grad()
    def _swap(self, names: Iterable[str]) -> None:
        for name in names:
            live, average = self._live(name), self.tensors[name]
            own = live.clone()
            live.copy_(average)
            average.copy_(own)
