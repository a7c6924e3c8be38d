"""Finds the sizes that fit in memory, and chooses the settings that are `auto`."""
