"""The readers of the annotation formats."""
