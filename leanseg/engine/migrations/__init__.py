"""Brings what an earlier leanseg stored up to date, as it is read."""
