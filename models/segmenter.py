"""A backbone and its heads: normalised images in, low-resolution logits out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.base import Head
from leanseg.models.recompute.plan import HoldSchedule, plan
from leanseg.models.recompute.runner import PLAIN, Runner
from leanseg.models.spec import ModelSpec
from leanseg.ops.recompute.tape import Tape
from leanseg.ops.runtime.ownership import hooks_active
from leanseg.ops.runtime.torch_private import NormBase, needs_stock_operators


class Logits(NamedTuple):
    main: Tensor  # at the output stride, or at stride 4 for DeepLabV3+
    aux: Tensor | None


class Model(nn.Module):
    """What the trainer needs of any network. Calling it gives `Logits`."""

    backbone: nn.Module
    # Code that leanseg did not write may leave weights unused, and is planned from its last pass.
    is_external = False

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
        """The last step of making one."""
        if self.frozen_backbone:
            self.backbone.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """What is frozen stays in evaluation mode."""
        super().train(mode)
        if self.frozen_backbone:
            self.backbone.eval()
        if self.frozen_statistics:
            for module in self.modules():
                if isinstance(module, NormBase):  # an ABN, or what `revert` makes of one
                    module.eval()
        return self


class Segmenter(Model):
    backbone: Backbone

    def __init__(
        self, spec: ModelSpec, backbone: Backbone, head: Head, aux_head: Head | None, **options: Any
    ) -> None:
        super().__init__(spec, **options)
        self.backbone, self.head, self.aux_head = backbone, head, aux_head
        self.freeze()

    def forward(self, images: Tensor) -> Logits:
        if not torch.is_grad_enabled() or needs_stock_operators():
            return self._run(images, None)
        if self.recompute != "none":
            if torch.compiler.is_compiling():  # a compiled graph would keep what it likes
                eager: Logits = torch.compiler.disable(self._run_on_tape)(images)
                return eager
            return self._run_on_tape(images)
        # The compiler, or the owner of the hooks, has its own ideas about what to keep.
        if not self.lean or torch.compiler.is_compiling() or hooks_active():
            return self._run(images, None)
        return self._run_on_tape(images)

    def schedules(self) -> tuple[HoldSchedule, ...]:
        """One for each of the backbone's steps, and a last one for the heads."""
        taps = {self.backbone.high.position}
        if self.head.reads_low:
            taps.add(self.backbone.low.position)
        if self.aux_head is not None:
            taps.add(self.backbone.middle.position)
        footprints = tuple(step.footprint for step in self.backbone.steps())
        return plan(footprints, self.head.peak, frozenset(taps), self.recompute)

    def _run_on_tape(self, images: Tensor) -> Logits:
        tape = Tape(images.device)
        with tape.recording():
            return self._run(images, [Runner(tape, schedule) for schedule in self.schedules()])

    def _run(self, images: Tensor, runners: Sequence[Runner] | None) -> Logits:
        features = self.backbone(images.contiguous(memory_format=torch.channels_last), runners)
        return self._run_heads(features, PLAIN if runners is None else runners[-1].enter())

    def _run_heads(self, features: Features, run: Runner) -> Logits:
        main = self.head(features, run)
        return Logits(main, None if self.aux_head is None else self.aux_head(features, run))
