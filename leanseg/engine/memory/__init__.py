"""Measuring memory, and knowing how much there is."""

from leanseg.engine.memory.measure import PeakMemory as PeakMemory
