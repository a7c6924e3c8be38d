"""Dropping and rebuilding tensors changes no loss, gradient, statistic or random number."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from leanseg.choices import RECOMPUTE
from leanseg.ops import revert
from tests.forks import on_ranks
from tests.models.networks import assert_same, loss_of, small_model, train_pass


def every_mode(model, images, **options):
    """The results with no recomputation, once the other modes have given the same bits."""
    start, results = copy.deepcopy(model.state_dict()), []
    for model.recompute in RECOMPUTE:
        for _ in range(2):  # the second pass is planned from the first
            model.load_state_dict(start)
            results.append(train_pass(model, images, **options))
            assert_same(results[-1], results[0])
    return results[0]


@pytest.mark.parametrize(
    ("backbone", "head", "spec", "options"),
    [
        ("resnet50", "deeplab", {}, {}),
        ("resnet50", "deeplab", {"activation": "elu"}, {"frozen_statistics": True}),
        ("resnet50c", "deeplab_mapillary", {"activation": "leaky_relu", "bands": 1}, {}),
        ("resnet18", "deeplab_plus", {"aux": True, "output_stride": 16}, {}),
        ("resnext101", "deeplab_plus", {"output_stride": 16}, {}),
        ("resnet50c", "deeplab_mmseg", {"aux": True}, {}),
        ("resnet18", "unet", {"output_stride": 32, "head_channels": 16}, {}),
    ],
)
def test_both_norms_in_every_mode_equal_plain_pytorch(thin_layers, backbone, head, spec, options):
    images = torch.randn(3, spec.get("bands", 3), 9, 115, dtype=torch.float64)
    plain = small_model(backbone, head, spec=spec, norm="standard", lean=False, **options).double()
    expected = train_pass(plain, images)
    for norm in ("inplace", "standard"):
        model = small_model(backbone, head, spec=spec, norm=norm, **options).double()
        assert_same(every_mode(model, images), expected, 1e-7)


@pytest.mark.parametrize("processor", ["AVX2", "AVX512"])
def test_either_weight_gradient_of_a_dilated_stage_is_plain_pytorchs(processor, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    images = torch.randn(2, 3, 41, 58, dtype=torch.float64)
    plain = small_model("resnet18", norm="standard", lean=False).double()
    model = small_model("resnet18").double()
    assert_same(train_pass(model, images), train_pass(plain, images), 1e-7)


@pytest.mark.parametrize(
    ("backbone", "head", "frozen"),
    [("resnet50", "deeplab", False), ("resnext101", "deeplab_mapillary", True)],
)
def test_a_reverted_model_trains_as_before(backbone, head, frozen):
    model = small_model(backbone, head, frozen_statistics=frozen).double()
    images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    expected = train_pass(copy.deepcopy(model), images)
    assert_same(every_mode(revert(model).train(), images), expected, 1e-7)


def test_wide_resnet38_repeats_its_channel_dropout(thin_layers):
    model = small_model("wide_resnet38", "deeplab_mapillary", lean=False)
    images = torch.randn(2, 3, 16, 24)
    expected = train_pass(model, images)
    model.recompute = "max"
    got = train_pass(model, images)
    for name in ["loss", "random", *dict(model.backbone.named_parameters("backbone"))]:
        torch.testing.assert_close(got[name], expected[name], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("norm", ["inplace", "standard"])
def test_under_autocast(norm):
    images = torch.randn(3, 3, 24, 60)
    model = small_model(head="deeplab_plus", norm=norm, lean=False)
    plain = train_pass(copy.deepcopy(model), images, autocast=True)
    model.lean = True
    lean = every_mode(model, images, autocast=True)
    assert lean["loss"] == plain["loss"]
    assert_same(lean, plain, 0.05)  # two operators round their gradients differently


def test_scales_of_zero_or_nearly():
    models = [small_model(norm=norm).double() for norm in ("standard", "inplace")]
    for model in models:
        for block in model.backbone.layer2:
            block.bn3.weight.data[::2] = 0
            block.bn1.weight.data[0] = 1e-12
    images = torch.randn(3, 3, 24, 24, dtype=torch.float64)
    assert_same(every_mode(models[1], images), train_pass(models[0], images), 1e-7)


def test_two_forwards_then_two_backwards_of_one_graph():
    images = torch.randn(2, 2, 3, 24, 24, dtype=torch.float64, requires_grad=True)
    results = []
    for options in ({"norm": "standard", "lean": False}, {"recompute": "max"}):
        model = small_model(**options).double()
        loss = loss_of(model(images[0])) + loss_of(model(images[1]))
        first = torch.autograd.grad(loss, images, retain_graph=True)
        results.append([*first, *torch.autograd.grad(loss, model.backbone.conv1.weight)])
    torch.testing.assert_close(*results)


def test_a_weight_changed_before_backward_is_still_an_error():
    model = small_model(recompute="max")
    loss = loss_of(model(torch.randn(2, 3, 24, 24)))
    with torch.no_grad():
        model.backbone.layer1[0].conv2.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an in-?place operation"):
        loss.backward()


def call_with_other_weights(model, images):
    weights = {name: weight * 1.5 for name, weight in model.named_parameters()}
    loss_of(torch.func.functional_call(model, weights, images)).backward()


def step_twice_after_pruning(model, images):
    for conv in model.modules():
        if isinstance(conv, torch.nn.Conv2d):
            prune.custom_from_mask(conv, "weight", torch.rand_like(conv.weight) > 0.3)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimiser.zero_grad()
        loss_of(model(images)).backward()
        optimiser.step()


@pytest.mark.parametrize("use", [call_with_other_weights, step_twice_after_pruning])
def test_rebuilding_uses_the_weights_that_forward_used(use):
    images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    results = []
    for options in ({"norm": "standard", "lean": False}, {}, {"recompute": "max"}):
        model = small_model(**options).double()
        use(model, images)
        results.append({name: weight.grad for name, weight in model.named_parameters()})
        assert_same(results[-1], results[0], 1e-6)


@pytest.mark.parametrize("backward", [True, False])
def test_nothing_waits_for_the_garbage_collector(backward):
    model, storages = small_model(recompute="max"), []
    model(torch.randn(2, 3, 24, 24))  # so that the next pass has a plan, and holds something
    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(
                lambda _, __, out: storages.append(weakref.ref(out.untyped_storage()))
            )
    gc.disable()
    try:
        loss = loss_of(model(torch.randn(2, 3, 24, 24)))
        assert any(storage() is not None for storage in storages)
        if backward:
            loss.backward()
        else:
            del loss
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


@pytest.mark.parametrize("recompute", ["none", "max"])
def test_inside_a_users_checkpoint(recompute):
    model = small_model(recompute=recompute, frozen_statistics=True)
    images = torch.randn(2, 3, 24, 24)
    expected = train_pass(model, images)["backbone.conv1.weight"]
    torch.manual_seed(1)
    loss = loss_of(checkpoint(model, images, use_reentrant=False))
    torch.testing.assert_close(torch.autograd.grad(loss, model.backbone.conv1.weight)[0], expected)


@pytest.mark.parametrize("recompute", ["none", "max"])
def test_compiled(recompute):
    model = small_model("resnet18", "deeplab_plus", recompute=recompute)
    images = torch.randn(1, 3, 24, 32)
    expected = train_pass(copy.deepcopy(model), images)
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=recompute == "none")
    got = train_pass(model, images)
    for name in ("loss", "backbone.conv1.weight", "backbone.bn1.running_mean"):
        torch.testing.assert_close(got[name], expected[name], rtol=1e-3, atol=1e-6)


def one_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(2)
    images = torch.randn(2, 3, 24, 24, dtype=torch.float64)
    spec = {"dropout": 0.0}
    expected = train_pass(small_model(spec=spec, norm="standard", lean=False).double(), images)
    del expected["loss"]
    for norm, recompute in itertools.product(["inplace_sync", "standard_sync"], ["none", "max"]):
        model = small_model(spec=spec, norm=norm, recompute=recompute).double()
        got = train_pass(DistributedDataParallel(model), images[rank : rank + 1])
        got = {name.removeprefix("module."): value for name, value in got.items() if name != "loss"}
        assert_same(got, expected, 1e-6)
    dist.destroy_process_group()


def test_two_ranks_with_one_image_each_equal_one_process(tmp_path):
    on_ranks(one_rank, tmp_path)


def test_under_torch_func_a_lean_model_runs_as_plain_pytorch():
    model, x = small_model("resnet18", recompute="max").eval(), torch.randn(1, 3, 16, 16)
    expected = torch.autograd.grad(loss_of(model(x.requires_grad_())), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: loss_of(model(x)))(x.detach()), expected)
