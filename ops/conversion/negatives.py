"""Where a fused ReLU's tiny negatives go, and whether anything there could tell them from zeros.

A value that differs from stock's, however little, is followed through every continuous operation.
It may end only at one that is indifferent to the difference:

- a converted norm on batch statistics. Subtracting the mean rounds the difference away, and a
  channel that holds nothing else is read as zeros;
- sigmoid and its like, which are far from 0 at 0, so that rounding does the same;
- a ReLU, while the value can only be lower than stock's: both sides of the tie give 0.

Max-pooling breaks ties by the difference. That is harmless only where each tied zero is a ReLU's,
since that ReLU drops the gradient whichever one is picked.

One trace remains: the weight gradient of a layer that reads tiny negatives includes them. It shows
only where stock's is exactly 0 and the incoming gradient is huge, as after a wholly dead layer,
where each norm finds no variance and multiplies the gradient by 1/√eps.
"""

from dataclasses import dataclass, field

from torch import nn

from leanseg.ops.conversion import operators
from leanseg.ops.conversion.graph import BOUNDARY, MERGE, OUTPUT, UNKNOWN, Graph, Operation, Value


@dataclass
class Reach:
    """Of one ReLU's tiny negatives. It is complete only if there is no `danger`."""

    readers: list[Operation] = field(default_factory=list)
    watched: set[nn.Module] = field(default_factory=set)  # their hooks would see a difference
    absorbers: set[nn.Module] = field(default_factory=set)  # the norms at which it ends
    danger: str = ""  # why the ReLU needs true zeros


def follow_negatives(graph: Graph, relu: Operation) -> Reach:
    reach = Reach()
    start = relu, True  # an operation, and whether its result can only be lower than stock's
    makers, seen = [start], {start}
    while makers:
        maker, lower = makers.pop()
        for op in graph.uses_until_overwritten(maker):
            if op.name == BOUNDARY:
                assert op.module is not None
                reach.watched.add(op.module)
                continue
            reach.readers.append(op)
            if op.norm is not None and maker.result not in op.inputs[1:]:
                reach.absorbers.add(op.norm)
            elif not (op.name in operators.ABSORB_TINY or (lower and _is_relu(op))):
                if not _passes_on(graph, op, maker.result):
                    return Reach(danger=_danger(op))
                onward = op, lower and (_keeps_order(op) or op.name in operators.MAXIMA)
                if onward not in seen:
                    seen.add(onward)
                    makers.append(onward)
    return reach


def _danger(op: Operation) -> str:
    if op.name == OUTPUT:
        return "its ReLU reaches the model's output, which needs true zeros"
    if op.name == UNKNOWN:
        return "its ReLU is stored, or goes to code that was not followed"
    return f"its ReLU is read by {op.name}, which may need true zeros"


def _passes_on(graph: Graph, op: Operation, value: Value) -> bool:
    """Whether the result is all that the difference changes, and only by about as much."""
    if op.in_place and graph.is_shared(op.result, op.time):
        return False
    if op.name in operators.MAXIMA:
        return not op.kwargs.get("return_indices") and _reads_only_relus(graph, op)
    if op.name == "mul":
        others = [arg for arg in op.args if arg is not value]
        return len(others) == 1 and not op.kwargs and _is_at_most_one(graph, others[0], op.time)
    return op.name == MERGE or op.name in operators.PASS_TINY


def _is_at_most_one(graph: Graph, factor: object, time: int) -> bool:
    """A larger factor could lift the difference to where a norm takes it for a real value."""
    if not isinstance(factor, Value):
        return isinstance(factor, int | float) and abs(factor) <= 1
    maker = graph.maker(factor, time)
    if maker is None or maker.conditional or maker.name not in operators.GATES:
        return False
    return not any(op.time < time for op in graph.writes(factor, maker.time))


def _is_relu(op: Operation) -> bool:
    activation = operators.invertible_activation(op.name, op.args, op.kwargs)
    return op.name == "relu6" or activation == ("relu", 0.0)


def _keeps_order(op: Operation) -> bool:
    """Whether a lower input never gives a higher result."""
    if op.name == "add":
        return len(op.args) == 2 and not op.kwargs
    if op.name == "interpolate":
        return op.kwargs.get("mode") in operators.MEAN_INTERPOLATIONS
    return op.name == MERGE or op.name in operators.MOVE_OR_AVERAGE


def _reads_only_relus(graph: Graph, pool: Operation) -> bool:
    """Whether the input is made of ReLUs' outputs alone, moved, averaged or added."""
    readers, seen = [pool], {pool}
    while readers:
        reader = readers.pop()
        for value in reader.inputs:
            maker = graph.maker(value, reader.time)
            if maker is None or maker.conditional:
                return False
            if any(op.time < reader.time for op in graph.writes(value, maker.time)):
                return False
            if _is_relu(maker) or maker in seen:
                continue
            if not (_keeps_order(maker) or maker.name in operators.MAXIMA):
                return False
            seen.add(maker)
            readers.append(maker)
    return True
