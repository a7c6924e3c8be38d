"""Hydra groups, found as pkg://leanseg.configs."""
