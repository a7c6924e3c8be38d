"""Conversion of any network so that it keeps less for backward, and back to stock modules."""

from leanseg.ops.conversion.model import conversion_report, convert, revert
from leanseg.ops.conversion.report import ConversionReport

__all__ = ["ConversionReport", "conversion_report", "convert", "revert"]
