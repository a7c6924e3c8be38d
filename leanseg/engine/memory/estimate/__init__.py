"""The memory of a step from shapes alone, and the search for the largest that fits."""
