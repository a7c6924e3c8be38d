"""Decides, from the data flow, which norms to convert and into what.

A norm is left alone, with its reason in the report, if that would save nothing, if its output or
residual is changed in place later, if a hook or unfollowed code would see a fused value, if it
needs true zeros in a copy that would be held anyway, or if its uses differ.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from leanseg.ops.conversion import operators
from leanseg.ops.conversion.graph import BOUNDARY, MERGE, UNKNOWN, Graph, Operation, Value
from leanseg.ops.conversion.hooks import has_hooks
from leanseg.ops.conversion.negatives import follow_negatives
from leanseg.ops.conversion.report import Pattern
from leanseg.ops.conversion.tracer import Arguments, Tracer
from leanseg.ops.runtime.torch_private import BatchNorm


@dataclass
class FusionPlan:
    pattern: Pattern
    callers: list[nn.Module]  # the modules that contain all its operations, outermost first
    watched: set[nn.Module] = field(default_factory=set)  # their hooks would see a fused value
    needs: set[nn.Module] = field(default_factory=set)  # norms without which nothing is saved
    float16: bool = False  # unused, and here for callers that pass the fields by position
    compiles: bool = True  # whether the operations can be fused under torch.compile too
    exact: str = ""  # why the ReLU's readers need true zeros, if they do
    absorbers: set[nn.Module] = field(default_factory=set)  # or the norms that its negatives reach
    batch_statistics: bool = True  # whether it uses them in training
    absorbs: bool = False  # whether it is one of another plan's absorbers
    guessed: bool = False  # a size was made up, so a branch may have been missed
    is_source: bool = False  # whether a tensor that backward needs can be rebuilt from its output


Outcome = FusionPlan | str  # a plan, or the reason why there is none


class _LeaveAlone(Exception):
    """Carries the reason."""


def plan_model(model: nn.Module, example: Arguments | None) -> dict[nn.Module, Outcome]:
    names = {module: name or "the model" for name, module in model.named_modules()}
    sites, failures = _plan_each_call(model, example, names)
    outcomes = {norm: _combine(norm, sites[norm], failures) for norm in _norms(model)}
    _drop_useless_plans(outcomes)
    _engage_absorbers(outcomes)
    for module, failure in reversed(failures.items()):
        for norm in _norms(module):
            if isinstance(reason := outcomes[norm], str) and reason.endswith("not followed"):
                outcomes[norm] = f"{reason} ({names[module]}: {failure})"
    return outcomes


def _plan_each_call(
    model: nn.Module, example: Arguments | None, names: dict[nn.Module, str]
) -> tuple[dict[nn.Module, list[Outcome]], dict[nn.Module, str]]:
    """The outcome of each call of each norm, and the reasons why modules could not be traced."""
    sites: dict[nn.Module, list[Outcome]] = defaultdict(list)
    failures: dict[nn.Module, str] = {}
    for module in names:  # outermost first, then whatever that did not reach
        if all(norm in sites for norm in _norms(module)) or module in failures:
            continue
        is_container = type(module).forward is nn.Module.forward and "forward" not in vars(module)
        if is_container or (isinstance(module, BatchNorm) and module is not model):
            continue
        tracer = Tracer(module, is_model=module is model)
        new = names.keys() - sites.keys()
        for training in (True, False):
            graph = tracer.trace(training, example if module is model else None)
            for op in graph.steps:
                if (norm := op.norm) is not None and norm in new:
                    sites[norm].append(_Site(graph, op, names).outcome())
        failures |= tracer.failures
    return sites, failures


def _norms(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, BatchNorm)]


def _norm_of(op: Operation | None) -> nn.Module | None:
    return None if op is None else op.norm


def _common_prefix(lists: list[list[nn.Module]]) -> list[nn.Module]:
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*lists, strict=False))
    return [level[0] for level in levels]


def _combine(norm: nn.Module, sites: list[Outcome], failures: dict[nn.Module, str]) -> Outcome:
    """One outcome for all the calls of a norm."""
    if isinstance(norm, LazyModuleMixin):
        return "it is lazy: run the model once before converting it"
    if is_parametrized(norm) or "forward" in vars(norm):
        return "it has a parametrization or a patched forward"
    if not sites:
        return "it is unused, runs without gradients, or is in code that was not followed"
    if reason := next((site for site in sites if isinstance(site, str)), None):
        return reason
    plans = [site for site in sites if isinstance(site, FusionPlan)]
    callers = _common_prefix([plan.callers for plan in plans])
    if len({plan.pattern for plan in plans}) > 1 or not callers:
        return "it is used in several places or modes that differ"
    for module in failures:
        parts = set(module.modules())
        if norm in parts and (callers[-1] is module or callers[-1] not in parts):
            return "it may also be called by code that was not followed"
    return _strictest(plans, callers)


def _strictest(plans: list[FusionPlan], callers: list[nn.Module]) -> FusionPlan:
    return FusionPlan(
        plans[0].pattern,
        callers,
        watched=set().union(*(plan.watched for plan in plans)),
        needs=set().union(*(plan.needs for plan in plans)),
        compiles=all(plan.compiles for plan in plans),
        exact=next((plan.exact for plan in plans if plan.exact), ""),
        absorbers=set().union(*(plan.absorbers for plan in plans)),
        batch_statistics=any(plan.batch_statistics for plan in plans),
        guessed=any(plan.guessed for plan in plans),
        is_source=any(plan.is_source for plan in plans),
    )


def _drop_useless_plans(outcomes: dict[nn.Module, Outcome]) -> None:
    """A plan saves nothing without the norms that it needs, and others may need it in turn."""
    plans = {norm: plan for norm, plan in outcomes.items() if isinstance(plan, FusionPlan)}
    while useless := [norm for norm, plan in plans.items() if plan.needs - plans.keys()]:
        for norm in useless:
            outcomes[norm] = "nothing to save: a norm that shares its sum or input is left alone"
            del plans[norm]


def _engage_absorbers(outcomes: dict[nn.Module, Outcome]) -> None:
    """A stock or frozen norm would hand the tiny negatives on, magnified."""
    plans = {norm: plan for norm, plan in outcomes.items() if isinstance(plan, FusionPlan)}
    able = {norm for norm, plan in plans.items() if plan.batch_statistics}
    for plan in plans.values():
        if not plan.exact and plan.absorbers - able:
            plan.exact = "its ReLU reaches a norm that is left alone or always frozen"
        if plan.exact:
            plan.absorbers = set()
        for norm in plan.absorbers:
            plans[norm].absorbs = True


class _Site:
    """One call of one norm."""

    def __init__(self, graph: Graph, norm: Operation, names: dict[nn.Module, str]) -> None:
        self.graph, self.norm, self.names = graph, norm, names
        # SyncBatchNorm is always traced in eval mode.
        trains = bool(norm.kwargs.get("training")) or isinstance(norm.norm, nn.SyncBatchNorm)
        self.plan = FusionPlan(Pattern(), [], batch_statistics=trains, guessed=graph.guessed)
        self.chain = [norm]  # the operations to fuse
        self.readers: list[Operation] = []  # of the result

    def outcome(self) -> Outcome:
        try:
            self._find_pattern()
            self._check_result()
            self._check_input()
            self._check_hooks()
        except _LeaveAlone as reason:
            return str(reason)
        last = self.chain[-1]
        self.plan.is_source = bool(self.plan.pattern.then) or self._is_source(last)
        # After an in-place operation, the code may go on using the Pending tensor for the result.
        later = self.graph.readers(last.result, last.time) if last.in_place else []
        functions = {op.function for op in self.chain + later} - {None}
        self.plan.compiles = functions <= operators.overridable()
        # The model's output is the one operation outside every call.
        stacks = [op.calls or self.norm.calls[:1] for op in self.chain + self.readers]
        self.plan.callers = _common_prefix([[call.module for call in stack] for stack in stacks])
        return self.plan

    def _is_source(self, maker: Operation, depth: int = 0) -> bool:
        """Whether cheap operations lead from the result to a tensor that is saved.

        The input of a block's last norm counts, since that is kept while its γ is near 0.
        """
        for op in self.graph.readers(maker.result, maker.time):
            if depth and (op.name in operators.KEEP_INPUT or op.name == "mul"):
                return True
            if op.name in operators.CONVOLUTIONS:
                norm = self.graph.only_reader(op)
                total = self.graph.only_reader(norm) if norm and norm.norm else None
                if total is not None and total.name == "add":
                    return True
            onward = op.name == MERGE or (op.name in operators.CHEAP and not op.in_place)
            if onward and depth < 6 and self._is_source(op, depth + 1):
                return True
        return False

    def _find_pattern(self) -> None:
        reader, residual = self.graph.only_reader(self.norm), False
        if reader is not None and self._fused_operand(reader) is self.norm:
            self.chain.append(reader)
            reader, residual = self.graph.only_reader(reader), True
        self.plan.pattern = Pattern(residual=residual)
        if reader is None or not reader.args or reader.args[0] is not self.chain[-1].output:
            return
        if fused := operators.invertible_activation(reader.name, reader.args, reader.kwargs):
            self.plan.pattern = Pattern(*fused, residual)
            self.chain.append(reader)
        elif reader.in_place and reader.name in operators.KEEP_INPUT_IN_PLACE:
            self.plan.pattern = Pattern(residual=residual, then=reader.name)
            self.chain.append(reader)

    def _fused_operand(self, op: Operation) -> Operation | None:
        """The norm that this sum is fused into. Where two norms are added, it is the first."""
        if not operators.is_plain_sum(op.name, op.args, op.kwargs):
            return None
        if not all(isinstance(arg, Value) for arg in op.args):
            return None
        operands = op.args[:1] if op.in_place else op.args
        return next(filter(None, (self._norm_feeding(arg, op) for arg in operands)), None)

    def _norm_feeding(self, value: Value, reader: Operation) -> Operation | None:
        maker = self.graph.maker(value, reader.time)
        if maker and maker.norm and self.graph.only_reader(maker) is reader:
            return maker
        return None

    def _check_result(self) -> None:
        pattern, last = self.plan.pattern, self.chain[-1]
        if pattern.activation == "relu":
            self._check_relu_readers(last)
        if not pattern.then:  # with `then`, only that activation ever sees the result
            self.readers += self.graph.readers(last.result, last.time)
            self._check_unchanged(last.result, last, "output")
        if pattern.activation == "identity" and not pattern.then:
            self._check_result_is_kept(last)
        if pattern.residual:
            addition = self.chain[1]
            residual = next(arg for arg in addition.args if arg is not self.norm.output)
            self._check_unchanged(residual, addition, "residual")
            if shortcut := _norm_of(self._norm_feeding(residual, addition)):
                self.plan.needs.add(shortcut)
            elif not self._is_kept(residual, addition.time):
                raise _LeaveAlone("nothing to save: it would keep the sum's other term instead")

    def _check_result_is_kept(self, last: Operation) -> None:
        reader = self.graph.only_reader(last)
        owner = _norm_of(self._fused_operand(reader)) if reader and last is self.norm else None
        if owner:
            self.plan.needs.add(owner)  # which keeps this as its residual
        elif not self._is_kept(last.result, last.time + 1):
            raise _LeaveAlone("nothing to save: no later layer keeps its output")

    def _is_kept(self, value: Value, time: int, depth: int = 4) -> bool:
        """Whether backward holds the value, as it is at that time, whatever this norm does."""
        maker = self.graph.maker(value, time)
        if maker is not None and maker.name in operators.KEEP_OUTPUT:
            return True
        for op in self.graph.readers(value, maker.time if maker else -1):
            if op.in_place and op.output is value:
                return False
            if op.name in operators.KEEP_INPUT and op.inputs[0] is value:
                return True
            if op.name == MERGE and depth and op.output is not None:
                return self._is_kept(op.output, op.time + 1, depth - 1)
        return False

    def _check_unchanged(self, value: Value, since: Operation, role: str) -> None:
        for op in self.graph.writes(value, since.time):
            if op.name == UNKNOWN:
                raise _LeaveAlone(f"its {role} is stored, or goes to code that was not followed")
            raise _LeaveAlone(f"its {role} is changed in place later, by {op.name}")

    def _check_relu_readers(self, last: Operation) -> None:
        """The fused ReLU writes tiny negatives for zeros. Who could tell gets true zeros."""
        reach = follow_negatives(self.graph, last)
        self.plan.exact = reach.danger or self._hook_on(reach.watched)
        if self.graph.guessed and not self.plan.exact:
            self.plan.exact = "the model takes a size as a number, which may hide a reader"
        if self.plan.exact:
            self._check_exact_readers(last)
        else:
            self.readers += reach.readers
            self.plan.watched |= reach.watched
            self.plan.absorbers = reach.absorbers

    def _check_exact_readers(self, maker: Operation) -> None:
        """The copy with true zeros saves nothing if a view, a checkpoint or a caller holds it."""
        for op in self.graph.uses(maker.result, maker.time):
            if op.name == BOUNDARY:
                assert op.module is not None
                self.plan.watched.add(op.module)
                continue
            self.readers.append(op)
            if op.name == MERGE or (op.name in operators.DROPOUTS and not op.in_place):
                self._check_exact_readers(op)  # its result may be the same tensor
            elif op.name not in operators.FRESH or op.region not in (None, self.norm.region):
                raise _LeaveAlone(self.plan.exact)

    def _check_input(self) -> None:
        call, x = self.norm.calls[-1], self.norm.inputs[0]
        if call.inputs != [x]:
            raise _LeaveAlone("its own forward changes the input before normalising it")
        if self._is_kept(x, self.norm.time):
            raise _LeaveAlone("nothing to save: another layer keeps its input")
        self.plan.needs.update(filter(None, map(_norm_of, self.graph.readers(x))))
        if any(op.region is not self.norm.region for op in self.chain):
            raise _LeaveAlone("a checkpoint starts or ends between it and its activation")
        # The norm is computed at the end of the chain, so nothing may depend on it before that.
        end = self.chain[-1].time
        waiting = self.graph.steps[self.norm.time + 1 : end]
        if any(op.norm is call.module for op in waiting):
            raise _LeaveAlone("it is called again before its activation")
        if any(op.time < end for op in self.graph.writes(x, self.norm.time)):
            raise _LeaveAlone("its input is changed in place before its activation")

    def _check_hooks(self) -> None:
        for maker, reader in zip(self.chain, self.chain[1:], strict=False):
            for op in self.graph.uses(maker.result, maker.time):
                if op.module is not None and op.time < reader.time:
                    self.plan.watched.add(op.module)
        if reason := self._hook_on(self.plan.watched):
            raise _LeaveAlone(reason)

    def _hook_on(self, modules: set[nn.Module]) -> str:
        hooked = [self.names[module] for module in modules if has_hooks(module)]
        return f"a hook on {min(hooked)} must see its true output" if hooked else ""
