"""Seeded small networks, rich in exact zeros, for scripts/random_networks.py.

A network is written as Python source, so its listing is the code that ran.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_GLOBALS = {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint}


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(";")]


# {x} is the operand, {y} another of its shape, and {n} {c} {h} {w} are its sizes.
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
    {x}.view({x}.size()); {x}.flatten(2).reshape({n}, {c}, {w}, {h}); F.pad({x}, (1, 0, 0, 1));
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


class Part(nn.Module):
    """Runs `source`, which defines a forward function over this module's children."""

    source: str
    code: Any

    def forward(self, *inputs: Tensor) -> Any:
        return self.code(self, *inputs)


@dataclass
class Case:
    network: Part
    images: Tensor
    image_kind: str
    dtype: torch.dtype  # of the converted network
    channels_last: bool
    input_gradient: bool
    saved_tensor_hooks: bool

    def __str__(self) -> str:
        flags = [name for name, value in vars(self).items() if value is True]
        images = f"{self.image_kind} images {list(self.images.shape)}"
        lines = [", ".join([images, str(self.dtype), *flags])]
        for name, part in self.network.named_modules():
            if isinstance(part, Part):
                lines += [f"# {name or 'the network'}", part.source]
        return "\n".join(lines)


def generate(seed: int) -> Case:
    rng = random.Random(seed)
    # oneDNN takes longer to prepare for a new shape than these convolutions take to run.
    with torch.random.fork_rng(devices=[]), torch.backends.mkldnn.flags(False, None, None, None):
        torch.default_generator.manual_seed(seed)
        kind = rng.choice(["smooth"] * 4 + ["noisy"] * 4 + ["half blank"] * 2 + ["flat", "zero"])
        images = _images(rng, kind)
        while (network := _Writer(rng, checkpoints=rng.random() < 0.5).network(images)) is None:
            pass
    dtype = rng.choice([torch.float32, torch.float64])
    flags = (rng.random() < chance for chance in (0.4, 0.85, 0.25))
    return Case(network, images, kind, dtype, *flags)


def _images(rng: random.Random, kind: str) -> Tensor:
    n, c, h, w = rng.randint(2, 4), rng.randint(2, 4), rng.randint(4, 8), rng.randint(4, 8)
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


class _Writer:
    """Writes one Part."""

    def __init__(self, rng: random.Random, checkpoints: bool, depth: int = 0) -> None:
        self.rng, self.checkpoints, self.depth = rng, checkpoints, depth
        self.part = Part()
        self.lines: list[str] = []
        self.values: list[_Value] = []  # those that keep their name, for any later line to read
        self.names: dict[str, Any] = {"self": self.part}
        self.wrote_late = False

    def network(self, images: Tensor) -> Part | None:
        """None if stock cannot differentiate it."""
        outputs = self.write([images.clone().requires_grad_()], self.rng.randint(3, 6))
        if self.wrote_late:
            try:
                torch.stack([y.sample.sum() for y in outputs]).sum().backward()
            except RuntimeError:
                return None
        for module in self.part.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_running_stats()
        self.part.zero_grad()
        return self.part

    def write(self, inputs: list[Tensor], length: int) -> list[_Value]:
        self.values = [_Value(f"x{i}", x) for i, x in enumerate(inputs)]
        self.names |= {x.name: x.sample for x in self.values}
        header = f"def forward(self, {', '.join(x.name for x in self.values)}):"
        moves = {self.unit: 8, self.residual: 3, self.probe: 3, self.convolve: 1, self.activate: 1}
        moves |= {self.linear: 3, self.join: 2, self.excite: 1, self.nest: 2 * (self.depth < 2)}
        for index in range(length):
            move = self.rng.choices(list(moves), list(moves.values()))[0]
            x = self.values[-1] if self.chance(0.75) else self.rng.choice(self.values)
            self.keep(self.unit(x) if index == self.depth == 0 else move(x))
            # Under a checkpoint, stock does not notice a write that spoils its backward.
            if not (self.checkpoints or self.depth) and self.chance(0.1):
                self.write_late()
        made = self.values[len(inputs) :]
        outputs = [y for y in made if not y.read or self.chance(0.05)]
        if not self.depth:  # a ReLU that is returned as it is would be left alone
            outputs = [self.keep(self.convolve(y)) if self.chance(0.7) else y for y in outputs]
        self.lines.append(f"return {', '.join(y.name for y in outputs)},")
        self.part.source = "\n    ".join([header, *self.lines])
        exec(self.part.source, scope := dict(_GLOBALS))
        self.part.code = scope["forward"]
        return outputs

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def keep(self, x: _Value) -> _Value:
        if x not in self.values:
            self.values.append(x)
        return x

    def apply(self, template: str, x: _Value, writable: bool = False) -> _Value:
        y = self.partner(x) if "{y}" in template else x
        sizes = dict(zip("nchw", x.sample.shape, strict=True))
        code = template.format(x=x.name, y=y.name, **sizes)
        if code.startswith("nn."):
            return self.call(eval(code, _GLOBALS), code, x, writable)
        y.read = True
        return self.assign(code, x, writable)

    def call(self, module: nn.Module, note: str, x: _Value, writable: bool = True) -> _Value:
        return self.assign(f"{self.register(module)}({x.name})", x, writable, note)

    def register(self, module: nn.Module) -> str:
        name = f"m{len(list(self.part.children()))}"
        self.part.add_module(name, module)
        return f"self.{name}"

    def assign(self, code: str, x: _Value, writable: bool = False, note: str = "") -> _Value:
        """Mostly reuses x's name, since the layer overwrites only what no variable holds."""
        if self.chance(0.08):
            self.keep(x)
        name = f"v{len(self.lines)}" if x in self.values else x.name
        x.read, x.writable = True, False
        self.lines.append(f"{name} = {code}" + (f"  # {note}" if note else ""))
        self.names[name] = eval(code, _GLOBALS, self.names)
        return _Value(name, self.names[name], writable)

    def partner(self, x: _Value) -> _Value:
        """Another value of x's shape, made from an earlier one if need be."""
        _, c, h, w = x.sample.shape
        others = [y for y in self.values if y is not x] or [x]
        y = self.rng.choice([y for y in others if y.sample.shape == x.sample.shape] or others)
        if y.sample.shape[2:] != (h, w):
            y = self.apply(f"F.interpolate({{x}}, size=({h}, {w}))", y)
        if y.sample.shape[1] != c or y is x:
            y = self.convolve(y, c)
            y = self.normalise(y) if self.chance(0.6) else y
        return self.keep(y)

    def unit(self, x: _Value, width: int = 0) -> _Value:
        x = self.convolve(x, width) if width or self.chance(0.92) else x
        x = self.normalise(x)
        return self.activate(x) if self.chance(0.9) else x

    def residual(self, x: _Value) -> _Value:
        width = x.sample.shape[1]
        y = self.unit(x, width) if self.chance(0.5) else x
        y = self.normalise(self.convolve(y, width))
        template = self.rng.choice(SUMS + SUMS_IN_PLACE * 2 * y.writable)
        y = self.apply(template if self.chance(0.3) else template.replace("{y}", x.name), y, True)
        return self.activate(y) if self.chance(0.85) else y

    def probe(self, x: _Value) -> _Value:
        x = self.convolve(x) if self.chance(0.6) else x
        return self.apply(self.rng.choice(SENSITIVE), x) if self.chance(0.7) else self.activate(x)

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
        inner = _Writer(self.rng, self.checkpoints, self.depth + 1)
        results = inner.write([y.sample for y in given], self.rng.randint(1, 3))
        part, arguments = self.register(inner.part), ", ".join(y.name for y in given)
        code = f"{part}({arguments})"
        if self.checkpoints and self.chance(0.7):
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
            eval(code, _GLOBALS, self.names)
            self.lines.append(code)
            self.wrote_late = True

    def activate(self, x: _Value) -> _Value:
        in_place = x.writable and self.chance(0.5)
        if self.chance(0.7):
            return self.apply(self.rng.choice(RELUS_IN_PLACE if in_place else RELUS), x)
        return self.apply(self.rng.choice(ACTIVATIONS_IN_PLACE if in_place else ACTIVATIONS), x)

    def convolve(self, x: _Value, width: int = 0) -> _Value:
        """With `width`, the result has that many channels and x's height and width."""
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
        norm = nn.BatchNorm2d(c, affine=self.chance(0.92)).train(self.chance(0.88))
        note = f"nn.BatchNorm2d({c}, affine={norm.affine})" + ("" if norm.training else ".eval()")
        if norm.affine:
            gamma, beta = self.gamma(c), self.beta(c)
            norm.weight.data, norm.bias.data = torch.tensor(gamma), torch.tensor(beta)
            note += f", γ={gamma}, β={beta}"
        return self.call(norm, note, x)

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
