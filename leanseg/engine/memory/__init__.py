"""Measures and estimates a run's memory, and plans what fits."""

from leanseg.engine.memory.measure import PeakMemory as PeakMemory
