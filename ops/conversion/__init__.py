"""Conversion of any BatchNorm network to in-place layers, and back.

tracer.py finds the data flow, planner.py decides what is safe, and layer.py and pending.py carry
the decision out on each call. The model's own code is never rewritten.
"""

from leanseg.ops.conversion.model import conversion_report, convert, revert
from leanseg.ops.conversion.report import ConversionReport

__all__ = ["ConversionReport", "conversion_report", "convert", "revert"]
