"""The objects that `leanseg.train` takes beside its overrides, which no config file can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor, nn

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, eq=False)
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
        """Lists the given objects that a run's results depend on, which a resume needs again."""
        return [k for k, value in vars(self).items() if value is not None and k != "callbacks"]

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # a config is copied often, and a data set may be large

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a config goes from rank to rank, and each has its own objects
