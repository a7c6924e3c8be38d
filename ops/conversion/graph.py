"""A model's data flow, as a list of operations in the order they ran."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from leanseg.ops.runtime.torch_private import BatchNorm

# Names of the operations that are not torch operators.
BOUNDARY = "<boundary>"  # the values enter or leave `module`, so its hooks would see them
MERGE = "<merge>"  # the output is one of the inputs, depending on a branch
OUTPUT = "<output>"  # the model returns the values
UNKNOWN = "<unknown>"  # code that was not followed may do anything to the values


class Value:
    """One tensor. An in-place operation has its target as its output."""

    def __init__(self, may_view: tuple["Value", ...] = ()) -> None:
        # This value, and those whose storage it may share.
        self.memory: set[Value] = {self}.union(*(value.memory for value in may_view))


@dataclass(eq=False)
class Call:
    module: nn.Module
    inputs: list[Value]


@dataclass(eq=False)
class Operation:
    name: str
    inputs: list[Value]
    calls: tuple[Call, ...]  # the module calls under way, outermost first
    output: Value | None = None
    args: tuple[Any, ...] = ()  # with a Value in place of each tensor
    kwargs: dict[str, Any] = field(default_factory=dict)
    function: object = None
    in_place: bool = False
    module: nn.Module | None = None  # of BOUNDARY, and of UNKNOWN where a whole module is unknown
    region: object = None  # stands for the checkpoint, or other saved-tensor hook, that it ran in
    time: int = 0
    conditional: bool = False  # in place, on a branch that later readers need not have taken

    @property
    def result(self) -> Value:
        assert self.output is not None
        return self.output

    @property
    def norm(self) -> nn.Module | None:
        """The BatchNorm whose work this is."""
        is_norm = self.name == "batch_norm" and isinstance(self.calls[-1].module, BatchNorm)
        return self.calls[-1].module if is_norm else None


class Graph:
    """Holds every branch: where the code forks, one path is listed after the other."""

    def __init__(self, steps: list[Operation], guessed: bool = False) -> None:
        self.steps = steps
        self.guessed = guessed  # a size was made up, so branches that test it may be missing
        self._first_view: dict[Value, int] = {}
        self._uses: dict[Value, list[Operation]] = defaultdict(list)
        self._makers: dict[Value, list[Operation]] = defaultdict(list)
        self._writes: dict[Value, list[Operation]] = defaultdict(list)
        for time, op in enumerate(steps):
            op.time = time
            for value in dict.fromkeys(op.inputs):
                self._uses[value].append(op)
            if op.output is not None:
                self._makers[op.output].append(op)
                for owner in op.output.memory - {op.output}:
                    self._first_view.setdefault(owner, time)
            written = op.inputs if op.name == UNKNOWN else []
            if op.in_place and op.output is not None:
                written = [op.output]
            for owner in {owner for value in written for owner in value.memory}:
                self._writes[owner].append(op)

    def uses(self, value: Value, after: int = -1) -> list[Operation]:
        return [op for op in self._uses[value] if op.time > after]

    def uses_until_overwritten(self, maker: Operation) -> Iterator[Operation]:
        for op in self.uses(maker.result, maker.time):
            yield op
            if op.in_place and op.output is maker.output and not op.conditional:
                return

    def is_shared(self, value: Value, time: int) -> bool:
        """Whether a write to the value may show elsewhere: in a view, a buffer or an argument."""
        is_made_here = any(not op.in_place for op in self._makers[value])
        return not is_made_here or len(value.memory) > 1 or self._first_view.get(value, time) < time

    def readers(self, value: Value, after: int = -1) -> list[Operation]:
        return [op for op in self.uses(value, after) if op.name != BOUNDARY]

    def maker(self, value: Value, before: int) -> Operation | None:
        """The latest operation that made or changed the value before that time."""
        return next((op for op in reversed(self._makers[value]) if op.time < before), None)

    def writes(self, value: Value, after: int) -> Iterator[Operation]:
        """The operations that may change the value's memory, through any view of it."""
        for owner in value.memory:
            yield from (op for op in self._writes[owner] if op.time > after)

    def only_reader(self, maker: Operation) -> Operation | None:
        """The one operation that sees what `maker` produced, if there is just one."""
        readers = self.readers(maker.result, maker.time)
        overwritten = readers and readers[0].in_place and readers[0].output is maker.output
        return readers[0] if overwritten or len(readers) == 1 else None
