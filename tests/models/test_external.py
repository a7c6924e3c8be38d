"""timm's, smp's and users' networks, against those libraries' own modules in float64."""

import copy
import json

import pytest
import safetensors.torch
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.engine.records.weights import ModelInfo, load_weights, save_weights
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.external import smp_decoders
from leanseg.models.external.sizes import Intake, find_intake
from leanseg.models.pretrained import load_initial, load_pretrained
from leanseg.models.spec import ModelSpec
from leanseg.ops import InPlaceABN
from scripts.benchmarks.conversion import gradient_error
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator, build_step
from scripts.correctness import timm_families


def model_of(head="deeplab_plus", backbone="timm:test_resnet", spec=None, **options):
    spec = {"classes": 3, "head_channels": 8, "dropout": 0} | (spec or {})
    return build_model(ModelSpec(head=head, backbone=backbone, **spec), **options)


def custom(network, spec=None, **options):
    return model_of("custom", "custom", spec, network=network, **options)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_step_is_stocks(name):
    verdict, details = timm_families.check(name)
    assert verdict == "equal", details


def test_the_sweep_notices_another_gradient(monkeypatch):
    monkeypatch.setattr("leanseg.ops.recompute.repeatable.with_same_draws", lambda f, *_: f)
    monkeypatch.setattr(timm.layers.Mlp, "forward", lambda m, x: m.fc2(F.dropout(m.fc1(x))))
    assert timm_families.check("test_vit")[0] == "DIFFERENT"


def test_a_backbone_gives_timms_features_with_timms_weights(tmp_path):
    classifier = timm.create_model("test_efficientnet").eval()
    torch.save(classifier.state_dict(), tmp_path / "weights.pth")
    model = model_of("deeplab", "timm:test_efficientnet", {"output_stride": 8}).eval()
    load_pretrained(model, str(tmp_path / "weights.pth"))
    dilated = timm.create_model("test_efficientnet", output_stride=8).eval()
    dilated.load_state_dict(classifier.state_dict())
    x = torch.randn(1, 3, 50, 70)
    expected = dilated.forward_intermediates(x, intermediates_only=True)[-1]
    assert model.backbone.stride == 8
    torch.testing.assert_close(model.backbone(x).high, expected)


def test_other_bands_answer_a_grey_image_alike(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), path := tmp_path / "weights.pth")
    grey, found = torch.randn(1, 1, 40, 40), []
    for bands in (3, 1, 6):
        model = model_of(spec={"bands": bands}).eval()
        load_pretrained(model, str(path))
        found.append(model.backbone(grey.expand(1, bands, 40, 40)).high)
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext"])
def test_weights_that_timm_would_load_in_part_are_refused(tmp_path, name):
    state = timm.create_model(name).state_dict()
    del state[[key for key in state if key.endswith("conv_dw.weight")][-1]]
    torch.save(state, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="conv_dw"):
        load_pretrained(model_of(backbone=f"timm:{name}"), str(tmp_path / "weights.pth"))


@pytest.mark.parametrize(
    ("name", "words"),
    [("efficientnet_b00", "Did you mean efficientnet_b0"), ("resnet18.zz", "resnet18.a1_in1k")],
)
def test_a_wrong_name_gets_the_right_ones(name, words):
    with pytest.raises(UserError, match=words):
        model_of(backbone=f"timm:{name}")


@pytest.mark.parametrize(
    ("head", "backbone"),
    [
        ("deeplab", "timm:local-dir:."),
        ("smp:Unet", "timm:local-dir:."),
        ("smp:builtins.print", "resnet18"),
        ("builtins.print", "resnet18"),
        ("custom", "builtins.print"),
    ],
)
def test_a_weights_file_cannot_name_code(tmp_path, monkeypatch, head, backbone):
    model, path = model_of(), tmp_path / "model.safetensors"
    save_weights(
        path, model, ModelInfo(model.spec, "abc", [(0, 0, 0)] * 3, [0] * 3, [1] * 3, (8, 8))
    )
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    metadata["spec"] = json.dumps(
        json.loads(metadata["spec"]) | {"head": head, "backbone": backbone}
    )
    safetensors.torch.save_file({"weight": torch.ones(1)}, path, metadata)
    made = []
    monkeypatch.setattr(timm, "create_model", lambda *args, **_: made.append(args))
    with pytest.raises(UserError, match=r"no network called|unknown|no file may name code"):
        load_weights(path)
    assert not made


@pytest.mark.parametrize("arch", ["Unet", "FPN", "UPerNet"])
@pytest.mark.parametrize("recompute", ["none", "max"])
def test_an_smp_model_is_smps_before_its_last_upsampling(arch, recompute):
    ours = model_of(f"smp:{arch}", recompute=recompute).double()
    theirs = smp.create_model(arch, "tu-test_resnet", None, classes=3).double()
    theirs.segmentation_head[1] = nn.Identity()
    theirs.load_state_dict(ours.network.state_dict())
    assert (type(ours.network) is type(theirs)) == (arch == "Unet")
    x, outputs = torch.randn(2, 3, 32, 64, dtype=torch.float64), []
    for run in (theirs, lambda x: ours(x).main):
        torch.manual_seed(0)
        outputs.append(run(x))
        outputs[-1].square().sum().backward()
    torch.testing.assert_close(*outputs)
    assert gradient_error(theirs, ours) < 1e-8
    torch.testing.assert_close(ours.network.state_dict(), theirs.state_dict())


def test_a_decoder_that_smp_has_changed_stays_smps(monkeypatch):
    monkeypatch.setattr(smp.decoders.fpn.decoder.MergeBlock, "forward", lambda self, x: x[0])
    assert type(model_of("smp:FPN").network) is smp.FPN
    assert "FPN" in smp_decoders._FORWARDS


class Picky(nn.Module):
    """Takes multiples of 16 in NCHW alone."""

    def __init__(self, classes=3, bands=3):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(bands, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.last = nn.Conv2d(4, classes, 1)

    def forward(self, x):
        x = self.encoder(x)
        context = F.interpolate(F.avg_pool2d(x, 16), scale_factor=16.0)
        return {"out": self.last(x + context * x.view(len(x), -1).mean())}


def test_a_network_gets_the_sizes_and_the_layout_that_it_takes():
    network, x = Picky(), torch.randn(2, 3, 20, 45)
    expected = copy.deepcopy(network)(F.pad(x, (0, 19, 0, 12)))["out"][..., :20, :45]
    model = custom(network)
    assert model.intake == Intake((32, 32), channels_last=False)
    torch.testing.assert_close(model(x).main, expected)


@pytest.mark.parametrize("rounds_up", [False, True])
def test_logits_stay_on_their_pixels_if_a_network_rounds_and_then_upsamples(rounds_up):
    pool = nn.MaxPool2d(16, ceil_mode=rounds_up)
    network = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), pool, nn.Upsample(scale_factor=16))
    nn.init.ones_(network[0].weight)
    x = torch.zeros(1, 3, 111, 65)
    x[..., 80:96, 48:64] = 1
    assert torch.equal(custom(network)(x).main, 3 * x)


def test_no_padding_where_it_would_not_help():
    for network in (nn.Conv2d(3, 3, 4, 4), nn.Conv2d(3, 3, 3, 4, 1), nn.Conv2d(3, 3, 15)):
        assert custom(network).intake == Intake()


def test_windows_are_put_back_where_they_were():
    x = torch.randn(2, 3, 10, 21)

    def halved(windows):
        assert windows.shape[2:] == (4, 8)
        return [windows[..., ::2, ::2]]

    assert torch.equal(Intake((4, 8), windows=True)(halved, x)[0], x[..., ::2, ::2])


def test_a_network_that_takes_small_images_alone_gets_windows():
    network, positions = nn.Conv2d(3, 3, 1), torch.zeros(224)

    def run(images):
        return [network(images) + positions[torch.arange(images.shape[2]), None]]

    assert find_intake(network, run, 3, "it", (224, 224)) == Intake((224, 224), windows=True)


def ending_in(function):
    network = nn.Conv2d(3, 3, 1)
    network.register_forward_hook(lambda _, __, y: function(y))
    return network


@pytest.mark.parametrize(
    ("network", "options", "words"),
    [
        (Picky(classes=5), {}, "Give the network 3 outputs"),
        (Picky(bands=4), {}, "fails on a float32 image of 3 bands"),
        (nn.Conv2d(3, 3, 1), {"frozen_backbone": True}, "no part called backbone"),
        (nn.Identity(), {}, "no parameters"),
        (nn.Conv2d(3, 3, 1).requires_grad_(False), {}, "All of Conv2d is frozen"),
        (ending_in(lambda y: (y, y)), {}, "returns a tuple. Return the logits as one tensor"),
        (ending_in(torch.Tensor.long), {}, "No gradient can pass"),
        (ending_in(torch.Tensor.detach), {}, "No gradient can pass"),
    ],
)
def test_a_network_that_cannot_serve_is_told_why(network, options, words):
    with pytest.raises(UserError, match=words):
        custom(network, **options)(torch.zeros(2, 3, 8, 8))


def test_the_twin_of_a_network_with_hand_placed_layers_is_standard():
    model = custom(nn.Sequential(nn.Conv2d(3, 3, 1), InPlaceABN(3)), norm="standard")
    assert not any(isinstance(module, InPlaceABN) for module in model.modules())


def test_fine_tuning_keeps_all_but_the_classifier(tmp_path):
    old = Picky(classes=7)
    torch.save(old.state_dict(), tmp_path / "old.pth")
    model = custom(Picky(bands=1), {"bands": 1})
    assert "new: last" in load_initial(model, tmp_path / "old.pth", same_classes=False)
    first = old.encoder[0].weight.sum(1, keepdim=True)
    torch.testing.assert_close(model.network.encoder[0].weight, first)
    with pytest.raises(UserError, match="is missing"):
        load_initial(custom(nn.Conv2d(3, 3, 1)), tmp_path / "old.pth", same_classes=False)


class TwoClassifiers(nn.Module):
    """They are not declared last, and a hidden layer is as wide as they are."""

    def __init__(self, classes=3):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, classes, 1), nn.ConvTranspose2d(3, classes, 1)
        self.encoder = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))

    def forward(self, x):
        x = self.encoder(x)
        return self.fine(x) + self.coarse(x)


@pytest.mark.parametrize(("classes", "same"), [(3, True), (3, False), (5, False)])
def test_fine_tuning_finds_the_classifiers_by_what_they_feed(tmp_path, classes, same):
    torch.save(old := TwoClassifiers(classes).state_dict(), tmp_path / "old.pth")
    model = custom(TwoClassifiers())
    load_initial(model, tmp_path / "old.pth", same_classes=same)
    state = model.network.state_dict()
    new = {key.split(".")[0] for key in state if not torch.equal(state[key], old[key])}
    assert new == (set() if same else {"fine", "coarse"})
    assert model.network.training and all(p.grad is None for p in model.parameters())


def test_fine_tuning_takes_smps_own_pspnet(tmp_path):
    theirs = smp.PSPNet("resnet18", None, classes=5)
    torch.save(theirs.state_dict(), tmp_path / "old.pth")
    model = model_of("smp:PSPNet", "resnet18")
    assert load_initial(model, tmp_path / "old.pth", False).endswith("; new: segmentation_head.0")
    assert torch.equal(model.timm.conv1.weight, theirs.encoder.conv1.weight)


@pytest.mark.parametrize(
    ("head", "backbone", "precision", "arm"),
    [
        ("deeplab_plus", "timm:test_efficientnet", "bf16", "inplace"),
        ("deeplab", "timm:test_vit", "bf16", "stock"),
        ("smp:Unet", "timm:test_resnet", "fp32", "max"),
    ],
)
def test_the_estimate_is_the_measurement(head, backbone, precision, arm):
    setting, size = Setting(head, backbone, 3, 16, precision), (192, 192)
    step = build_step(setting, RIVALS[arm], torch.device("cpu"))
    measured = measure_step(step, [noise_batch(4, size, 3)]).peak_bytes
    estimated = build_estimator(setting, RIVALS[arm], "cpu").step(4, size).peak_bytes
    assert estimated == pytest.approx(measured, rel=0.05)


def test_a_size_that_a_network_cannot_take_is_named():
    with pytest.raises(UserError, match=r"1 image\(s\) of 32×32.*data.batch=2"):
        model_of("smp:UPerNet")(torch.randn(1, 3, 32, 32))
