"""From a split to the training samples of a run."""
