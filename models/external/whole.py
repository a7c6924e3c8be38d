"""A whole network from elsewhere: one of segmentation_models.pytorch's, or the user's own."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from leanseg.errors import UserError
from leanseg.models.external.margins import align_features, find_margin, margins_in
from leanseg.models.external.marks import store_padding_in_weights
from leanseg.models.external.patches import Padding, find_padding
from leanseg.models.external.sizes import find_intake
from leanseg.models.external.smp_decoders import reorder_decoder
from leanseg.models.external.timm_models import Make, first_that_builds, published
from leanseg.models.layers import apply_norm
from leanseg.models.segmenter import Logits, Model
from leanseg.models.spec import ModelSpec
from leanseg.ops.modules import ABN


class WholeNetwork(Model):
    is_external = True
    padding: Padding | None = None

    def __init__(
        self,
        spec: ModelSpec,
        network: nn.Module,
        norm: type[ABN],
        make_timm: Make | None = None,  # of an smp network's encoder
        **options: Any,
    ) -> None:
        super().__init__(spec, **options)
        self.network, self.make_timm = network, make_timm
        if (weight := next(network.parameters(), None)) is None:
            raise UserError(f"{type(network).__name__} has no parameters, so it cannot be trained.")
        if self.frozen_backbone and self.backbone is network:
            raise UserError(
                f"backbone.frozen=true, but {type(network).__name__} has no part called backbone "
                "or encoder. Give it one, or freeze what you like in its own code."
            )
        if spec.smp_arch:  # its decoder joins the encoder's maps, so each must be in place
            align_features(self.timm, spec.bands)
        self.margin = None if spec.smp_arch else find_margin(network, self.own_logits, spec.bands)
        self.choose_intake()
        if self.intake.multiple == (1, 1) and not margins_in(self):
            self.padding = find_padding(network, self.own_logits, spec.bands)
        store_padding_in_weights(self)
        if self.lean or self.recompute != "none":
            size = self.intake.multiple if self.intake.windows else (128, 128)
            example = (
                torch.arange(spec.bands * size[0] * size[1], device=weight.device).square().sin()
            )
            reorder_decoder(network, spec.smp_arch, example.view(1, spec.bands, *size))
        apply_norm(network, norm)
        self.freeze()
        if not any(each.requires_grad for each in network.parameters()):
            raise UserError(f"All of {type(network).__name__} is frozen, so it cannot be trained.")

    def choose_intake(self) -> None:
        """Finds the sizes and the layout that the network takes."""
        spec, name = self.spec, type(self.network).__name__
        window = published(spec.timm_name).input_size[1:] if spec.timm_name else None
        self.intake = find_intake(
            self.network, self._aligned, spec.bands, name, window, gives_logits=True
        )
        self.train(self.training)

    @property
    def backbone(self) -> nn.Module:  # type: ignore[override]
        """The part called backbone or encoder, or else the whole network."""
        parts = dict(self.network.named_children())
        return parts.get("backbone", parts.get("encoder", self.network))

    @property
    def timm(self) -> nn.Module:
        return self.backbone.get_submodule("model")

    @torch.enable_grad()
    def last_of(self, layers: Iterable[nn.Module]) -> set[nn.Module]:
        """Finds the layers whose outputs reach the logits through none of the others."""
        outputs: list[tuple[nn.Module, Tensor]] = []

        def cut(layer: nn.Module, _: object, output: Tensor) -> Tensor:
            outputs.append((layer, output.detach().requires_grad_()))
            return outputs[-1][1].clone()  # what follows may work in place

        size = self.intake.multiple if self.intake.windows else (128, 192)
        images = next(self.parameters()).new_zeros(1, self.spec.bands, *size)
        with ExitStack() as stack:
            stack.callback(self.train, self.training)
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(cut))
            logits = self.eval().intake(self._aligned, images)[0]
        if not (outputs and logits.requires_grad):
            return set()
        ran, leaves = zip(*outputs, strict=True)
        gradients = torch.autograd.grad(logits.sum(), leaves, allow_unused=True)
        return {layer for layer, found in zip(ran, gradients, strict=True) if found is not None}

    def logits(self, images: Tensor) -> Logits:
        return self.padding(self._unpadded, images) if self.padding else self._unpadded(images)

    def _unpadded(self, images: Tensor) -> Logits:
        return Logits(self.intake(self._aligned, images)[0], None)

    def _aligned(self, images: Tensor) -> list[Tensor]:
        return self.margin(self.own_logits, images) if self.margin else self.own_logits(images)

    def own_logits(self, images: Tensor) -> list[Tensor]:
        """What the network itself returns, with no margin and no padding."""
        logits = self.network(images)
        if isinstance(logits, Mapping):  # as torchvision's and Hugging Face's models return
            logits = logits.get("out", logits.get("logits", logits))
        name, classes = type(self.network).__name__, self.spec.classes
        if not isinstance(logits, Tensor):
            raise UserError(
                f"{name} returns a {type(logits).__name__}. Return the logits as one tensor, or in "
                "a dict under 'out' or 'logits'."
            )
        if logits.dim() != 4 or logits.shape[:2] != (images.shape[0], classes):
            raise UserError(
                f"{name} returns {list(logits.shape)}, and this data needs logits of "
                f"N × {classes} × rows × columns. Give the network {classes} outputs, on axis 1."
            )
        is_training = self.network.training and torch.is_grad_enabled()
        if not logits.is_floating_point() or (is_training and not logits.requires_grad):
            raise UserError(
                f"No gradient can pass through what {name} returns. Return the logits themselves, "
                "without argmax, detach or no_grad."
            )
        return [logits]


def smp_network(spec: ModelSpec) -> tuple[nn.Module, Make]:
    """Builds an smp network, and a function that makes its encoder's timm network again."""
    if find_spec("segmentation_models_pytorch") is None:
        raise UserError("model=smp needs an extra: run pip install segmentation-models-pytorch")
    assert spec.timm_name is not None
    make = partial(_smp_model, spec)
    network, options = first_that_builds(make, spec.timm_name, {})
    # The loss upsamples the logits by itself, and so never holds them at full size.
    network.get_submodule("segmentation_head").apply(_remove_last_upsampling)
    return network, partial(_smp_encoder, spec, **options)


def _remove_last_upsampling(head: nn.Module) -> None:
    if isinstance(head, nn.Sequential) and len(head) == 3 and isinstance(head[1], nn.Upsample):
        head[1] = nn.Identity()


def _smp_model(spec: ModelSpec, pretrained: bool = False, **options: Any) -> nn.Module:
    import segmentation_models_pytorch as smp

    if spec.smp_arch in ("DeepLabV3", "DeepLabV3Plus"):
        options["encoder_output_stride"] = spec.output_stride
    name, weights = f"tu-{spec.timm_name}", pretrained or None
    network: nn.Module
    network = smp.create_model(spec.smp_arch, name, weights, spec.bands, spec.classes, **options)
    return network


def _smp_encoder(spec: ModelSpec, **options: Any) -> nn.Module:
    return _smp_model(spec, **options).get_submodule("encoder.model")
