"""In-place activated batch norm and the fused loss. Needs only torch."""

if __name__ != "leanseg.ops":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.ops")

from leanseg.ops import stored as stored  # older pickles open from here on
from leanseg.ops.abn.activation import ACT_ELU, ACT_LEAKY_RELU, ACT_NONE, ACT_RELU
from leanseg.ops.abn.exchange import active_group, set_active_group
from leanseg.ops.conversion import ConversionReport, conversion_report, convert, revert
from leanseg.ops.functional import inplace_abn, inplace_abn_sync
from leanseg.ops.loss.functions import upsample_argmax, upsample_cross_entropy, upsample_dice
from leanseg.ops.modules import ABN, ABNSync, InPlaceABN, InPlaceABNSync
from leanseg.ops.recompute.engine import recomputing
from leanseg.ops.verification import verify

__all__ = [
    "ABN",
    "ACT_ELU",
    "ACT_LEAKY_RELU",
    "ACT_NONE",
    "ACT_RELU",
    "ABNSync",
    "ConversionReport",
    "InPlaceABN",
    "InPlaceABNSync",
    "active_group",
    "conversion_report",
    "convert",
    "inplace_abn",
    "inplace_abn_sync",
    "recomputing",
    "revert",
    "set_active_group",
    "upsample_argmax",
    "upsample_cross_entropy",
    "upsample_dice",
    "verify",
]
