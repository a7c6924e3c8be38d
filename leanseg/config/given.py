"""The objects that `leanseg.train` takes beside its overrides, which no config file can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor, nn

Callback = Callable[[dict[str, Any]], object]
RECORDED = ("network", "train_set", "val_set", "loss")  # a run's results depend on these


@dataclass(frozen=True, eq=False, kw_only=True)
class Given:
    network: "nn.Module | None" = None
    train_set: Any = None
    val_set: Any = None
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None
    callbacks: Sequence[Callback] = ()

    @property
    def has_data(self) -> bool:
        return self.train_set is not None or self.val_set is not None

    def names(self) -> list[str]:
        return [name for name in RECORDED if getattr(self, name) is not None]

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # a config is copied often, and a data set may be large

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a config goes from rank to rank, and each has its own objects
