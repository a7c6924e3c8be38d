"""Cuts, scales and augments the training crops of a run."""
