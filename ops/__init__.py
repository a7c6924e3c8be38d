"""In-place activated batch norm and the fused loss. Needs only torch."""

if __name__ != "leanseg.ops":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.ops")

from leanseg.ops.conversion import ConversionReport, conversion_report, convert, revert
from leanseg.ops.loss.functions import upsample_argmax, upsample_cross_entropy, upsample_dice
from leanseg.ops.modules import ABN, ABNSync, InPlaceABN, InPlaceABNSync

__all__ = [
    "ABN",
    "ABNSync",
    "ConversionReport",
    "InPlaceABN",
    "InPlaceABNSync",
    "conversion_report",
    "convert",
    "revert",
    "upsample_argmax",
    "upsample_cross_entropy",
    "upsample_dice",
]
