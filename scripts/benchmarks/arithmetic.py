"""Counts the convolution arithmetic that each level of recomputation adds to a step.

    python -m scripts.benchmarks arithmetic

It counts from shapes alone. Figures in brackets are with standard batch norm.
"""

from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from leanseg.choices import RECOMPUTE
from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.output import print_header, print_row

SPECS = [
    ModelSpec(backbone="resnet50", classes=19, output_stride=8),
    ModelSpec(backbone="resnet101", classes=19, output_stride=8),
    ModelSpec(head="deeplab_plus", backbone="resnet18", classes=19),
    ModelSpec(head="deeplab_plus", backbone="resnet50", classes=19),
    ModelSpec(head="deeplab_mapillary", backbone="resnext101", classes=19, output_stride=8),
    ModelSpec(head="deeplab_mapillary", backbone="wide_resnet38", classes=19, output_stride=8),
]


def added_arithmetic(spec: ModelSpec, norm: str) -> dict[str, float]:
    """Counts each level's repeated convolutions, as a share of a plain step's arithmetic."""
    with torch.device("meta"):
        model = build_model(spec, norm=norm)
        images = torch.empty(2, spec.bands, 512, 512)
    shares = {}
    for mode in RECOMPUTE:
        model.recompute = mode
        model(images)  # the next pass is planned from this one
        with FlopCounterMode(display=False) as forward:
            loss = model(images).main.sum()
        with FlopCounterMode(display=False) as backward:
            loss.backward()
        plain = 3 * _convolving(forward)  # each convolution, and its two gradients
        shares[mode] = _convolving(backward) / plain
    return shares


def _convolving(counter: FlopCounterMode) -> int:
    """Counts the operations of convolutions themselves, without those of their gradients."""
    return counter.get_flop_counts()["Global"].get(torch.ops.aten.convolution, 0)


def main(arguments: Sequence[str]) -> None:
    make_parser(__name__, __doc__).parse_args(arguments)
    print_header("Head", "Backbone", "Stride", *(f"`{mode}`" for mode in RECOMPUTE))
    for spec in SPECS:
        ours, standard = (added_arithmetic(spec, norm) for norm in ("inplace", "standard"))
        cells = [f"{ours[mode]:+.0%} ({standard[mode]:+.0%})" for mode in RECOMPUTE]
        print_row(spec.head, spec.backbone, str(spec.output_stride), *cells)
