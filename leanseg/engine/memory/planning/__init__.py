"""What fits in memory, and the values that stand for `auto`."""
