"""The layer under torch.compile, torch.export and ONNX."""

import pytest
import torch
from torch import nn

from leanseg.ops import ABN, InPlaceABN
from tests.ops.reference import assert_matches, channels_last, error, make_layer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("activation", "training"), [("relu", True), ("relu", False), ("identity", True)]
)
def test_one_graph_serves_any_size_and_any_gamma(activation, training):
    layer = make_layer(6, (activation, 0.0), DEVICE, momentum=None).train(training)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, shape in enumerate([(3, 6, 4, 5), (5, 6, 7, 9), (2, 6, 3, 8)]):
        x = channels_last(torch.randn(shape, device=DEVICE))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_matches(layer, x, torch.randn_like(x), call=compiled, tolerance=1e-5)
        nn.init.zeros_(layer.weight[step : step + 1])


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(nn.Conv2d(32, 32, 1, bias=False) for _ in range(4))
        self.norms = nn.ModuleList(make_layer(32, kind=kind) for _ in range(4))
        nn.init.zeros_(self.norms[1].weight[:2])

    def forward(self, x):
        h = self.norms[0](self.convs[0](x))
        h = self.norms[1](self.convs[1](h), x)
        return self.norms[3](self.convs[3](self.norms[2](self.convs[2](h))))


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storages.values()) - x.nbytes


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_the_gradients_and_the_saving(dynamic):
    ours, stock = Block(InPlaceABN), Block(ABN).double()
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic)
    x = channels_last(torch.randn(4, 32, 20, 24)).requires_grad_()
    wide, dy = x.detach().double().requires_grad_(), torch.randn_like(x)
    found = torch.autograd.grad(compiled(x), [x, *ours.parameters()], dy)
    expected = torch.autograd.grad(stock(wide), [wide, *stock.parameters()], dy.double())
    assert max(map(error, found, expected)) < 1e-4
    assert max(map(error, ours.buffers(), stock.buffers())) < 1e-5
    assert saved_bytes(compiled, x) < 0.56 * saved_bytes(Block(ABN), x)


def test_the_saving_survives_a_compiler_that_claims_to_be_exporting(monkeypatch):
    compiled = torch.compile(Block(InPlaceABN), fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)  # as torch 2.11's answers
    x = torch.randn(4, 32, 20, 24)
    assert saved_bytes(compiled, x) < 0.56 * saved_bytes(Block(ABN), x)


def test_the_saving_holds_under_autocast():
    compiled = torch.compile(Block(InPlaceABN), fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 32, 20, 24, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert saved_bytes(compiled, x) < 0.56 * saved_bytes(Block(ABN), x)


def test_a_hook_may_copy_what_is_saved():
    layer = make_layer(6, device=DEVICE)
    nn.init.zeros_(layer.weight[:2])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = channels_last(torch.randn(3, 6, 4, 5, device=DEVICE))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        assert_matches(layer, x, call=compiled)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_plain_operators(strict):
    model, x = Block(InPlaceABN).eval(), torch.randn(2, 32, 3, 3)
    program = torch.export.export(model, (x,), strict=strict)
    operators = " ".join(str(node.target) for node in program.graph.nodes)
    assert "batch_norm" in operators and "relu" in operators and "leanseg" not in operators
    torch.testing.assert_close(program.module()(x), Block(ABN).eval()(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, path = torch.randn(2, 32, 3, 3), tmp_path / "block.onnx"
    torch.onnx.export(Block(InPlaceABN).eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    other = torch.randn_like(x)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": other.numpy()})
    assert error(torch.from_numpy(found), Block(ABN).eval()(other)) < 1e-5
