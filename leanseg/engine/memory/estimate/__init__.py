"""Estimates a step's memory from shapes alone, and searches for the largest that fits."""
