"""A model's data flow, as a list of steps in the order they ran."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

# Steps that are not operators.
BOUNDARY = "<boundary>"  # the values enter or leave `module`, so its hooks would see them
MERGE = "<merge>"  # the output is one of the inputs, depending on a branch
OUTPUT = "<output>"  # the model returns the values
UNKNOWN = "<unknown>"  # code that was not followed may do anything to the values


class Value:
    """One tensor. An in-place step has its target as its output."""

    def __init__(self, may_view: tuple["Value", ...] = ()) -> None:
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

    @property
    def result(self) -> Value:
        assert self.output is not None
        return self.output


class Graph:
    """Holds every branch: where code forks, the steps of one path follow those of the other."""

    def __init__(self, steps: list[Operation]) -> None:
        self.steps = steps
        self._uses: dict[Value, list[Operation]] = defaultdict(list)
        self._makers: dict[Value, list[Operation]] = defaultdict(list)
        self._writes: dict[Value, list[Operation]] = defaultdict(list)
        for time, step in enumerate(steps):
            step.time = time
            for value in dict.fromkeys(step.inputs):
                self._uses[value].append(step)
            if step.output is not None:
                self._makers[step.output].append(step)
            written = step.inputs if step.name == UNKNOWN else []
            if step.in_place and step.output is not None:
                written = [step.output]
            for owner in {owner for value in written for owner in value.memory}:
                self._writes[owner].append(step)

    def uses(self, value: Value, after: int = -1) -> list[Operation]:
        return [step for step in self._uses[value] if step.time > after]

    def readers(self, value: Value, after: int = -1) -> list[Operation]:
        return [step for step in self.uses(value, after) if step.name != BOUNDARY]

    def maker(self, value: Value, before: int) -> Operation | None:
        """The step that gave the value the content it has at that time."""
        return next((step for step in reversed(self._makers[value]) if step.time < before), None)

    def writes(self, value: Value, after: int) -> Iterator[Operation]:
        """The steps that may change the value's memory, through any view of it."""
        for owner in value.memory:
            yield from (step for step in self._writes[owner] if step.time > after)

    def only_reader(self, maker: Operation) -> Operation | None:
        """The one step that sees what `maker` produced, if there is just one."""
        readers = self.readers(maker.result, maker.time)
        overwritten = readers and readers[0].in_place and readers[0].output is maker.output
        return readers[0] if overwritten or len(readers) == 1 else None
