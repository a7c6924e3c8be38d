"""Generates small random networks, rich in exact zeros, for random_networks.py.

A network is written as Python source, so its listing is the code that ran. It uses stock PyTorch
alone: an `ActivatedNorm` stands wherever an InPlaceABN is to be placed.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# When a model can be changed. A model that is not converted goes through the same changes.
BEFORE_CONVERT, AFTER_CONVERT, BETWEEN_PASSES = MOMENTS = (
    "before convert",
    "after convert",
    "between passes",
)


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(";")]


# {x} is the operand, {y} another of its shape, and {c} {h} {w} are its sizes.
# "nn." starts a module that is applied to {x}.
RELUS = _split("nn.ReLU(); F.relu({x}); torch.relu({x}); {x}.relu(); F.leaky_relu({x}, 0.0)")
RELUS_IN_PLACE = _split(
    "nn.ReLU(True); F.relu({x}, inplace=True); F.relu_({x}); torch.relu_({x}); {x}.relu_()"
)
ACTIVATIONS = _split(
    """nn.LeakyReLU(); F.leaky_relu({x}, 0.2); nn.ELU(); F.elu({x}, 0.5); nn.ReLU6(); nn.Hardtanh();
    F.hardtanh({x}, 0.0, 1.0); nn.PReLU({c}); nn.SiLU(); nn.GELU(); nn.Hardswish(); nn.Mish();
    {x}.sigmoid(); torch.tanh({x})"""
)
ACTIVATIONS_IN_PLACE = _split(
    """nn.LeakyReLU(0.1, True); F.leaky_relu_({x}); nn.ELU(inplace=True); nn.ReLU6(True);
    nn.SiLU(True); nn.Hardswish(True); nn.Hardsigmoid(True); F.hardtanh_({x})"""
)
# Readers that can tell a tiny number from zero.
SENSITIVE = _split(
    """{x}.abs(); {x}.clamp(min=0); {x}.clamp(-1, 0); {y} * ({x} > 0); {y} * ({x} >= 0);
    {y} * ({x} == 0); torch.where({x} < 0, {y}, {x}); {x}.sign() + {y}; F.normalize({x});
    F.normalize({x}, p=1); ({x}.relu() + 1e-6).sqrt(); ({x} * {x} + 0.01).sqrt(); {x}.softmax(1);
    torch.maximum({x}, {y}); {x}.amax(1, keepdim=True); {x}.amax((2, 3), keepdim=True) + {y};
    {x}.max(1, keepdim=True)[0]; nn.MaxPool2d(2, ceil_mode=True); F.max_pool2d({x}, 3, 1, 1);
    F.max_pool2d({x}, 3, 2, 1); nn.AdaptiveMaxPool2d(3);
    F.max_unpool2d(*F.max_pool2d({x}, 2, ceil_mode=True, return_indices=True), 2);
    F.max_unpool2d(F.avg_pool2d({y}, 2, ceil_mode=True), \
F.max_pool2d({x}, 2, ceil_mode=True, return_indices=True)[1], 2)"""
)
# Dropout draws in memory order, so it gets one layout.
LINEAR = _split(
    """-{x}; {x} * -2.0; 0.5 * {x}; {x} / 3; {x} + 0.0; {x} - 0.5; {x}.clone(); {x}.contiguous();
    {x}[:, : ({c} + 1) // 2]; {x}[:, :, ::2]; {x}.transpose(2, 3); {x}.flip(3);
    {x}.view({x}.size()); {x}.flatten(2).reshape({x}.mT.shape); F.pad({x}, (1, 0, 0, 1));
    F.pad({x}, (1, 1, 1, 1), mode='replicate'); nn.AvgPool2d(2, ceil_mode=True);
    F.avg_pool2d(F.pad({x}, (1, 1, 1, 1)), 3, 1); nn.AdaptiveAvgPool2d(3); nn.AdaptiveAvgPool2d(1);
    {x}.mean(1, keepdim=True); {x}.sum(2, keepdim=True); F.interpolate({x}, size=(6, 8));
    F.interpolate({x}, size=7, mode='bilinear'); F.interpolate({x}, size=6, mode='bicubic');
    F.dropout({x}.contiguous(), 0.3, self.training); nn.Dropout2d(0.3); nn.Identity()"""
)
JOINS = _split(
    """{x} + {y}; torch.add({y}, {x}); {x} - {y}; {y} - {x}; {x} * {y}; torch.cat([{x}, {y}], 1);
    torch.cat([{y}, {x}], 1); torch.cat([{x}, {y}], 2); torch.stack([{x}, {y}]).sum(0)"""
)
SUMS = _split("{x} + {y}; {y} + {x}; torch.add({x}, {y}); {x}.add({y})")
SUMS_IN_PLACE = _split("{x}.__iadd__({y}); {x}.add_({y})")
OTHER_NORMS = _split(
    """nn.GroupNorm(1, {c}); nn.GroupNorm({c}, {c}); nn.LayerNorm([{c}, {h}, {w}]);
    nn.InstanceNorm2d({c}); nn.InstanceNorm2d({c}, affine=True)"""
)
# Finite only straight after a ReLU, whose backward discards the infinite gradient at its zeros.
ROOTS = _split("{x}.sqrt(); {x}.pow(0.5); {x}.log().clamp(min=-3); {x}.log1p()")
# These make a new tensor of the same shape.
POINTWISE = _split(
    "{x} + 1; {x} * 0.5; {x}.relu(); {x}.abs(); {x}.sin(); {x} * {x}; F.silu({x}); ({x} == 0) + {x}"
)
CONDITIONS = _split(
    """{x}.dtype == self.precision; {x}.dtype != self.precision; {x}.shape[2] > {h};
    int({x}.shape[3]) == {w}; len({x}) % 2; self.flag; not self.flag; self.training;
    {x}.mean() > 0.21; float({x}.detach().max()) > 1.7; {x}.min() < 0"""
)
# Autograd does not notice these. The first three keep every sign.
HIDDEN_WRITES = _split(
    """{x}.data.mul_(0.5); {x}.detach().numpy()[:, :, ::2] *= 2; {x}.data = {x}.data * 0.5;
    {x}.data.clamp_(max=0.3); {x}.data[:, :1] = 0; {x}.detach().numpy()[..., :2] = 0"""
)
TENSOR_HOOKS = _split("lambda dy: dy * 0.5; lambda dy: dy.clamp(-1, 1); lambda dy: None")
HOOKS = _split(
    """register_forward_hook(lambda m, x, y: self.seen.append(y));
    register_forward_hook(lambda m, x, y: self.seen.append(y.detach()));
    register_forward_hook(lambda m, x, y: self.seen.append(x[0]));
    register_forward_hook(lambda m, x, y: 2 * y);
    register_forward_pre_hook(lambda m, x: self.seen.append(x[0]));
    register_forward_pre_hook(lambda m, x: x[0] * 0.5)"""
)
HOOK_THAT_WRITES = "register_forward_hook(lambda m, x, y: y.mul_(0.5))"
PRE_HOOK_THAT_WRITES = "register_forward_pre_hook(lambda m, x: x[0].sub_(0.25))"
# {m} is a module.
NORM_CHANGES = _split("{m}.train(not {m}.training); {m}.requires_grad_(False); {m}.momentum = 0.5")
AFFINE_CHANGES = _split(
    "nn.init.zeros_({m}.weight); {m}.weight.data[::2] = 0; {m}.bias.data.fill_(-12)"
)
REPLACEMENTS = _split("nn.ReLU(); nn.SiLU(); nn.Tanh(); nn.LeakyReLU(0.2); nn.Softsign()")


class ActivatedNorm(nn.BatchNorm2d):
    """Computes InPlaceABN's result with stock operators. `inplace` is only for that layer."""

    normalise = nn.BatchNorm2d.forward

    def __init__(self, width: int, affine: bool, activation: str, param: float, inplace: bool):
        super().__init__(width, affine=affine)
        self.activation, self.activation_param, self.inplace = activation, param, inplace

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        z = self.normalise(x) if residual is None else self.normalise(x) + residual
        if self.activation == "relu":
            return F.relu(z)
        # In place, as in leanseg's ABN, these save their output, so stock refuses a later write.
        in_place = residual is None or self.activation != "identity"
        if self.activation == "elu":
            return F.elu(z, self.activation_param, in_place)
        slope = self.activation_param if self.activation == "leaky_relu" else 1.0
        return F.leaky_relu(z, slope, in_place)


_GLOBALS = {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint}


class Part(nn.Module):
    """Runs `source`, which defines a forward function over this module's children."""

    source: str
    code: Any

    def __init__(self) -> None:
        super().__init__()
        self.flag = False
        self.precision = torch.float32  # so that a branch on dtype is the same in the reference
        self.seen: list[Tensor] = []  # by hooks
        self.changes: list[tuple[str, str]] = []  # each a moment and a statement

    def forward(self, *inputs: Tensor) -> Any:
        return self.code(self, *inputs)


def parts(model: nn.Module) -> list[Part]:
    return [module for module in model.modules() if isinstance(module, Part)]


def make_changes(model: nn.Module, moment: str) -> None:
    for part in parts(model):
        for when, statement in part.changes:
            if when == moment:
                exec(statement, _GLOBALS | {"self": part})


@dataclass
class Case:
    network: nn.Module
    images: list[Tensor]  # a batch for each pass
    image_kind: str
    dtype: torch.dtype  # of the network under test
    channels_last: bool = False
    input_gradient: bool = True
    saved_tensor_hooks: bool = False
    two_forwards: bool = False  # before one backward
    two_backwards: bool = False

    def __str__(self) -> str:
        flags = [name for name, value in vars(self).items() if value is True]
        sizes = " then ".join(str(list(batch.shape)) for batch in self.images)
        lines = [", ".join([f"{self.image_kind} images {sizes}", str(self.dtype), *flags])]
        for name, part in self.network.named_modules():
            if isinstance(part, Part):
                lines += [f"# {name or 'the network'}", part.source]
                lines += [f"{statement}  # {when}" for when, statement in part.changes]
        return "\n".join(lines)


def generate(seed: int) -> Case:
    rng = random.Random(seed)
    # oneDNN takes longer to prepare for a new shape than these convolutions take to run.
    with torch.random.fork_rng(devices=[]), torch.backends.mkldnn.flags(False, None, None, None):
        torch.default_generator.manual_seed(seed)
        kind = rng.choice(["smooth"] * 4 + ["noisy"] * 4 + ["half blank"] * 2 + ["flat", "zero"])
        first = _images(rng, kind, rng.randint(2, 4))
        style = _Style(*(rng.random() < chance for chance in (0.4, 0.5, 0.4, 0.5)))
        while (network := _Writer(rng, style).network(first)) is None:
            pass
        second = first.roll(1, 1)
        if rng.random() < 0.25:
            second = _images(rng, kind, first.shape[1])
            try:
                network(second)
            except RuntimeError:  # two of its branches meet only at the first size
                second = torch.cat([first, first[:1] * 0.5])
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()
    dtype = rng.choice([torch.float32, torch.float64])
    flags = (rng.random() < chance for chance in (0.4, 0.85, 0.08, 0.1, 0.1))
    return Case(network, [first, second], kind, dtype, *flags)


def _images(rng: random.Random, kind: str, c: int) -> Tensor:
    n, h, w = rng.randint(2, 4), rng.randint(4, 8), rng.randint(4, 8)
    if kind == "smooth":
        return F.interpolate(torch.randn(n, c, 3, 3), size=(h, w), mode="bilinear")
    if kind == "flat":
        return torch.randn(rng.choice([1, n]), c, 1, 1).expand(n, c, h, w).contiguous()
    images = torch.randn(n, c, h, w)
    images[..., : {"noisy": 0, "half blank": w // 2, "zero": w}[kind]] = 0
    return images


@dataclass(eq=False)
class _Value:
    name: str
    sample: Tensor  # each line is run as it is written, for its shape
    writable: bool = False  # stock's backward does not need it, so it may be changed in place
    read: bool = False
    hooked: bool = False  # a hook may hold it


@dataclass
class _Style:
    """What one network may have. Hooks make tensors escape, so many networks must go without."""

    checkpoints: bool
    hand_placed: bool
    hooks: bool
    changes: bool


class _Writer:
    """Writes one Part."""

    def __init__(self, rng: random.Random, style: _Style, depth: int = 0) -> None:
        self.rng, self.style, self.depth = rng, style, depth
        self.part = Part()
        self.lines: list[str] = []
        self.values: list[_Value] = []  # those that keep their name, for any later line to read
        self.names: dict[str, Any] = {"self": self.part}
        self.wrote_late = False

    def network(self, images: Tensor) -> Part | None:
        """Writes a whole network, or returns None if stock cannot differentiate it."""
        outputs = self.write([images.clone().requires_grad_()], self.rng.randint(3, 6))
        if self.wrote_late:
            try:
                torch.stack([y.sample.sum() for y in outputs]).sum().backward()
            except RuntimeError:
                return None
        self.part.zero_grad()
        return self.part

    def write(self, inputs: list[Tensor], length: int) -> list[_Value]:
        self.values = [_Value(f"x{i}", x) for i, x in enumerate(inputs)]
        self.names |= {x.name: x.sample for x in self.values}
        header = f"def forward(self, {', '.join(x.name for x in self.values)}):"
        moves = {self.unit: 8, self.residual: 3, self.probe: 3, self.convolve: 1, self.activate: 1}
        moves |= {self.linear: 3, self.join: 2, self.excite: 1, self.nest: 2 * (self.depth < 2)}
        moves |= {self.root: 1, self.branch: 2, self.meddle: 2}
        self.change(0.5, "self.flag = True")
        self.change(0.15, "self.train(not self.training)")
        for index in range(length):
            move = self.rng.choices(list(moves), list(moves.values()))[0]
            x = self.values[-1] if self.chance(0.75) else self.rng.choice(self.values)
            self.keep(self.unit(x) if index == self.depth == 0 else move(x))
            # Under a checkpoint, stock does not notice a write that spoils its backward.
            if not (self.style.checkpoints or self.depth) and self.chance(0.1):
                self.write_late()
        made = self.values[len(inputs) :]
        outputs = [y for y in made if not y.read or self.chance(0.05)]
        if not self.depth:  # what is returned as it is cannot be dropped
            outputs = [self.keep(self.convolve(y)) if self.chance(0.7) else y for y in outputs]
        self.lines.append(f"return {', '.join(y.name for y in outputs)},")
        self.part.source = "\n    ".join([header, *self.lines])
        exec(self.part.source, scope := dict(_GLOBALS))
        self.part.code = scope["forward"]
        return outputs

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def change(self, probability: float, statement: str) -> None:
        if self.style.changes and self.chance(probability):
            self.part.changes.append((self.rng.choice([AFTER_CONVERT, BETWEEN_PASSES]), statement))

    def keep(self, x: _Value) -> _Value:
        if x not in self.values:
            self.values.append(x)
        return x

    def apply(self, template: str, x: _Value, writable: bool = False) -> _Value:
        y = self.partner(x) if "{y}" in template else x
        code = _fill(template, x, y)
        if code.startswith("nn."):
            return self.call(eval(code, _GLOBALS), code, x, writable)
        y.read = True
        return self.assign(code, x, writable)

    def call(
        self, module: nn.Module, note: str, x: _Value, writable: bool = True, more: str = ""
    ) -> _Value:
        name = self.register(module)
        overwrites = getattr(module, "inplace", False)
        hooked = self.style.hooks and not overwrites and self.chance(0.2)
        if hooked:
            hooks = HOOKS + [HOOK_THAT_WRITES] * 2 * writable
            hooks += [PRE_HOOK_THAT_WRITES] * 2 * x.writable
            self.part.changes.append((self.rng.choice(MOMENTS), f"{name}.{self.rng.choice(hooks)}"))
        y = self.assign(f"{name}({x.name}{more})", x, writable, note, may_keep=not overwrites)
        y.hooked = hooked
        return y

    def latest(self) -> str:
        """The name of the module that was registered last."""
        return f"self.m{len(list(self.part.children())) - 1}"

    def register(self, module: nn.Module) -> str:
        self.part.add_module(f"m{len(list(self.part.children()))}", module)
        return self.latest()

    def assign(
        self, code: str, x: _Value, writable: bool = False, note: str = "", may_keep: bool = True
    ) -> _Value:
        """Writes an assignment, mostly to x's name: a tensor that a variable holds is not freed."""
        if may_keep and self.chance(0.08):
            self.keep(x)
        name = f"v{len(self.lines)}" if x in self.values else x.name
        x.read, x.writable = True, False
        self.lines.append(f"{name} = {code}" + (f"  # {note}" if note else ""))
        self.names[name] = eval(code, _GLOBALS, self.names)
        return _Value(name, self.names[name], writable)

    def execute(self, statement: str) -> None:
        exec(statement, _GLOBALS, self.names)
        self.lines.append(statement)

    def partner(self, x: _Value) -> _Value:
        """Another value of x's shape, made from an earlier one if need be."""
        _, c, h, w = x.sample.shape
        others = [y for y in self.values if y is not x] or [x]
        y = self.rng.choice([y for y in others if y.sample.shape == x.sample.shape] or others)
        if y.sample.shape[2:] != (h, w):
            y = self.apply(f"F.interpolate({{x}}, size={x.name}.shape[2:])", y)
        if y.sample.shape[1] != c or y is x:
            y = self.convolve(y, c)
            y = self.normalise(y) if self.chance(0.6) else y
        return self.keep(y)

    def unit(self, x: _Value, width: int = 0) -> _Value:
        x = self.convolve(x, width) if width or self.chance(0.92) else x
        if self.style.hand_placed and self.chance(0.6):
            return self.place(x, self.partner(x) if self.chance(0.15) else None)
        x = self.normalise(x)
        return self.activate(x) if self.chance(0.9) else x

    def residual(self, x: _Value) -> _Value:
        width = x.sample.shape[1]
        y = self.unit(x, width) if self.chance(0.5) else x
        y = self.convolve(y, width)
        if self.style.hand_placed and self.chance(0.6):
            return self.place(y, x)
        y = self.normalise(y)
        template = self.rng.choice(SUMS + SUMS_IN_PLACE * 2 * y.writable)
        y = self.apply(template if self.chance(0.3) else template.replace("{y}", x.name), y, True)
        return self.activate(y) if self.chance(0.85) else y

    def probe(self, x: _Value) -> _Value:
        x = self.convolve(x) if self.chance(0.6) else x
        return self.apply(self.rng.choice(SENSITIVE), x) if self.chance(0.7) else self.activate(x)

    def rectified(self, x: _Value) -> _Value:
        x = self.convolve(x)
        if self.style.hand_placed and self.chance(0.6):
            return self.place(x, activation="relu")
        return self.apply(self.rng.choice(RELUS[:-1]), self.normalise(x))

    def root(self, x: _Value) -> _Value:
        x = self.rectified(x)
        return self.apply(self.rng.choice(ROOTS), x)

    def branch(self, x: _Value) -> _Value:
        first, second = self.rng.sample(POINTWISE, 2)
        return self.apply(f"{first} if {self.rng.choice(CONDITIONS)} else {second}", x)

    def meddle(self, x: _Value) -> _Value:
        """Hooks a new tensor, or writes to it unknown to autograd, perhaps after it was read.

        No norm has read it yet: stock's gradient would then depend on how the norm is written.
        """
        writes = HIDDEN_WRITES
        if self.chance(0.5):
            x = self.rectified(x)
            # Stock reads ReLU's mask from the output, and the layer may read it from its input.
            writes = writes[:3] if self.style.hand_placed else writes
        else:
            x = self.convolve(x)
            x = self.normalise(x) if self.chance(0.5) else x
        self.keep(x)
        if self.chance(0.3):
            hook = self.rng.choice(TENSOR_HOOKS)
            self.execute(f"if {x.name}.requires_grad: {x.name}.register_hook({hook})")
            return x
        write = self.rng.choice(writes)
        # Whether a reader's backward sees newly assigned data depends on saved-tensor hooks.
        if ".data = " not in write and self.chance(0.5):
            self.keep(self.apply(self.rng.choice(POINTWISE), x))
        self.execute(_fill(write, x, x))
        return self.convolve(x)

    def linear(self, x: _Value) -> _Value:
        return self.apply(self.rng.choice(LINEAR), x)

    def join(self, x: _Value) -> _Value:
        return self.apply(self.rng.choice(JOINS), x)

    def excite(self, x: _Value) -> _Value:
        gate = self.activate(self.convolve(self.apply("{x}.mean((2, 3), keepdim=True)", x), 3))
        gate = self.convolve(gate, x.sample.shape[1])
        return self.apply(f"{x.name} * {{x}}.sigmoid()", gate)

    def nest(self, x: _Value) -> _Value:
        given = [x, self.rng.choice(self.values)][: self.rng.randint(1, 2)]
        if self.chance(0.3):  # so that a pattern can straddle the boundary
            given[0] = self.keep(self.normalise(self.convolve(x)))
        inner = _Writer(self.rng, self.style, self.depth + 1)
        results = inner.write([y.sample for y in given], self.rng.randint(1, 3))
        part, arguments = self.register(inner.part), ", ".join(y.name for y in given)
        code = f"{part}({arguments})"
        if self.style.checkpoints and self.chance(0.7):
            code = f"checkpoint({part}, {arguments}, use_reentrant=False)"
        given[0].read = True
        made = [_Value(f"v{len(self.lines)}_{i}", y.sample) for i, y in enumerate(results)]
        self.lines.append(f"{', '.join(y.name for y in made)}, = {code}")
        self.names |= {y.name: y.sample for y in made}
        self.values += made
        return made[-1]

    def write_late(self) -> None:
        """Changes a value in place that other lines may have read already."""
        x = self.rng.choice(self.values[1:])
        code = x.name + self.rng.choice([".mul_(0.5)", ".relu_()", "[:, :1].zero_()", ".sub_(1)"])
        with suppress(RuntimeError):  # autograd refuses a write to a view of the input
            self.execute(code)
            self.wrote_late = True

    def activate(self, x: _Value) -> _Value:
        in_place = x.writable and self.chance(0.5)
        choices = RELUS_IN_PLACE if in_place else RELUS
        if self.chance(0.3):
            choices = ACTIVATIONS_IN_PLACE if in_place else ACTIVATIONS
        template = self.rng.choice(choices)
        y = self.apply(template, x)
        if template.startswith("nn."):
            self.change(0.25, f"{self.latest()} = {self.rng.choice(REPLACEMENTS)}")
        return y

    def convolve(self, x: _Value, width: int = 0) -> _Value:
        """Writes a convolution of x. With `width`, it gives that many channels at x's size."""
        _, c, h, w = x.sample.shape
        out, bias = width or self.rng.randint(2, 6), self.rng.choice(["no", "zero", "random"])
        options = {"dense": "3, padding=1", "1x1": "1", "linear": ""}
        options["dilated"] = "3, padding=2, dilation=2"
        if width in (0, c):
            options["depthwise"] = f"3, padding=1, groups={c}"
        if c % 2 == out % 2 == 0:
            options["grouped"] = "3, padding=1, groups=2"
        if not width and min(h, w) > 4:
            options["strided"] = "3, stride=2, padding=1"
        if not width and max(h, w) < 6:
            options["transposed"] = self.rng.choice(["2, stride=2", "3, stride=2, padding=1"])
        kind = self.rng.choice([*options, "dense", "dense", "1x1"])
        name = {"linear": "Linear", "transposed": "ConvTranspose2d"}.get(kind, "Conv2d")
        arguments = [c, c if kind == "depthwise" else out, options[kind], f"bias={bias != 'no'}"]
        code = f"nn.{name}({', '.join(str(each) for each in arguments if each)})"
        layer = eval(code, _GLOBALS)
        weights = self.rng.choices(["random", "sparse", "Dirac", "zero"], [30, 5, 3, 1])[0]
        _fill_weights(layer, weights)
        if bias == "zero":
            nn.init.zeros_(layer.bias)
        note = f"{code}, {weights} weights, {bias} bias"
        if kind != "linear":
            return self.call(layer, note, x)
        code = f"{self.register(layer)}({x.name}.movedim(1, 3)).movedim(3, 1)"
        return self.assign(code, x, note=note)

    def normalise(self, x: _Value) -> _Value:
        _, c, h, w = x.sample.shape
        if h * w >= 4 and self.chance(0.07):
            return self.apply(self.rng.choice(OTHER_NORMS), x)
        norm = nn.BatchNorm2d(c, affine=self.chance(0.92))
        y = self.call(norm, f"nn.BatchNorm2d({c}, {self.set_up(norm)})", x)
        self.change_norm(norm)
        self.change(0.05, f"{self.latest()} = nn.BatchNorm2d({c}, dtype=self.precision)")
        return y

    def place(self, x: _Value, residual: _Value | None = None, activation: str = "") -> _Value:
        activation = activation or self.rng.choice(["relu"] * 3 + ["leaky_relu", "elu", "identity"])
        param = self.rng.choice([0.01, 0.2, 1.0])
        unshared = x.writable and not x.hooked and x not in self.values
        inplace = unshared and self.chance(0.4)
        norm = ActivatedNorm(x.sample.shape[1], self.chance(0.92), activation, param, inplace)
        note = f"InPlaceABN({activation}, {param}, inplace={inplace}, {self.set_up(norm)})"
        if residual is None:
            y = self.call(norm, note, x, writable=False)
        else:
            residual.read, residual.writable = True, False
            y = self.call(norm, note, x, activation == "identity", f", residual={residual.name}")
        self.change_norm(norm)
        return y

    def set_up(self, norm: nn.BatchNorm2d) -> str:
        """Gives the norm its mode and its parameters, and describes them."""
        note = f"training={norm.train(self.chance(0.88)).training}"
        if not norm.affine:
            return f"{note}, affine=False"
        gamma, beta = self.gamma(norm.num_features), self.beta(norm.num_features)
        norm.weight.data, norm.bias.data = torch.tensor(gamma), torch.tensor(beta)
        return f"{note}, γ={gamma}, β={beta}"

    def change_norm(self, norm: nn.BatchNorm2d) -> None:
        template = self.rng.choice(NORM_CHANGES + AFFINE_CHANGES * norm.affine)
        self.change(0.2, template.format(m=self.latest()))

    def gamma(self, count: int) -> list[float]:
        if self.chance(0.35):
            return [0.0 if self.chance(0.08) else 1.0] * count
        odd = [0.0, 0.0, 1e-2, 1e-4, 1e-8, -1.0, -0.6, -0.3] if self.chance(0.5) else []
        usual = [round(self.rng.uniform(0.5, 1.5), 2) for _ in range(count)]
        return [self.rng.choice(odd) if odd and self.chance(0.35) else each for each in usual]

    def beta(self, count: int) -> list[float]:
        dead = self.rng.choices([0, 0.3, 1], [15, 5, 1])[0]
        spread = self.rng.choice([0, 0.5])
        usual = [round(self.rng.gauss(0, spread), 2) for _ in range(count)]
        return [-12.0 if self.chance(dead) else each for each in usual]


def _fill(template: str, x: _Value, y: _Value) -> str:
    _, c, h, w = x.sample.shape
    return template.format(x=x.name, y=y.name, c=c, h=h, w=w)


def _fill_weights(layer: Any, kind: str) -> None:
    weight = layer.weight.data.mul_(2)  # keeps the signal's size through a ReLU
    if kind == "zero":
        weight.zero_()
    elif kind == "sparse":
        weight.mul_(torch.rand_like(weight) < 0.3)
    elif kind == "Dirac" and weight.dim() == 2:
        nn.init.eye_(weight)
    elif kind == "Dirac":
        nn.init.dirac_(weight, layer.groups)
