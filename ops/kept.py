"""Channels whose x̂ cannot be recovered from the output: their storage, and its size."""

import itertools
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

NOTHING_KEPT = None, None  # in place of the two fields of `Kept`


class Kept(NamedTuple):
    values: Tensor  # x's own bits, contiguous: outer × capacity × inner
    slots: Tensor  # int32 [C]: where a channel is in `values`, or negative if it is not


class KeptBudget:
    """What one layer remembers between calls about the number of channels that it keeps."""

    _tokens = itertools.count()
    _by_token: ClassVar[WeakValueDictionary[int, "KeptBudget"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self.token = next(self._tokens)  # identifies this object in compiled graphs
        self._by_token[self.token] = self
        self.reset()

    def reset(self) -> None:
        self.capacity = 0  # of the latest call; estimates from shapes alone use it too
        self.device_state: Any = None  # for a back end that cannot count without waiting

    @classmethod
    def of(cls, token: int) -> "KeptBudget":
        return cls._by_token.get(token) or cls()

    def __reduce__(self) -> tuple[type["KeptBudget"], tuple[()]]:
        return KeptBudget, ()  # a copied or unpickled layer starts from nothing
