"""A backbone and its heads: normalised images in, low-resolution logits out."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone
from leanseg.models.heads.base import Head
from leanseg.models.spec import ModelSpec
from leanseg.ops.recompute.engine import recomputing
from leanseg.ops.runtime.ownership import hooks_active
from leanseg.ops.runtime.torch_private import NormBase


class Logits(NamedTuple):
    main: Tensor  # at the output stride, or at stride 4 for DeepLabV3+
    aux: Tensor | None


class Model(nn.Module):
    """The base class of all networks that the trainer runs. Calling one gives `Logits`."""

    backbone: nn.Module
    is_external = False  # code that leanseg did not write, which may leave weights unused

    def __init__(
        self,
        spec: ModelSpec,
        *,
        frozen_statistics: bool,
        frozen_backbone: bool,
        lean: bool,
        recompute: str,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.frozen_statistics, self.frozen_backbone = frozen_statistics, frozen_backbone
        self.lean, self.recompute = lean, recompute

    def freeze(self) -> None:
        """Freezes what the options ask for. A subclass calls this once it has made its parts."""
        if self.frozen_backbone:
            self.backbone.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, but keeps what is frozen in evaluation mode."""
        super().train(mode)
        if self.frozen_backbone:
            self.backbone.eval()
        if self.frozen_statistics:
            for module in self.modules():
                if isinstance(module, NormBase):  # an ABN, or what `revert` makes of one
                    module.eval()
        return self

    def logits(self, images: Tensor) -> Logits:
        """Runs the network itself, which knows nothing of what is kept for backward."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Logits:
        if not torch.is_grad_enabled():
            return self.logits(images)
        if self.recompute != "none":
            run = self._saving
            if torch.compiler.is_compiling():  # a compiled graph would keep what it likes
                run = torch.compiler.disable(run)
            return run(images, self.recompute)
        # The compiler, or the owner of the hooks, has its own ideas about what to keep.
        if not self.lean or torch.compiler.is_compiling() or hooks_active():
            return self.logits(images)
        return self._saving(images, "lean")

    def _saving(self, images: Tensor, level: str) -> Logits:
        with recomputing(self, level):
            return self.logits(images)


class Segmenter(Model):
    backbone: Backbone

    def __init__(
        self, spec: ModelSpec, backbone: Backbone, head: Head, aux_head: Head | None, **options: Any
    ) -> None:
        super().__init__(spec, **options)
        self.backbone, self.head, self.aux_head = backbone, head, aux_head
        self.freeze()

    def logits(self, images: Tensor) -> Logits:
        images = images.contiguous(memory_format=torch.channels_last)
        features = self.backbone(images)
        main = self.head(features, images) if self.head.reads_images else self.head(features)
        return Logits(main, None if self.aux_head is None else self.aux_head(features))
