"""Conversion of any BatchNorm network to in-place layers, and back.

tracer.py finds the data flow, planner.py and negatives.py decide what is safe, and layer.py,
pending.py and exact.py carry the decision out on each call. The model's code is never rewritten.
"""

from leanseg.ops.conversion.model import conversion_report, convert, revert
from leanseg.ops.conversion.report import ConversionReport

__all__ = ["ConversionReport", "conversion_report", "convert", "revert"]
