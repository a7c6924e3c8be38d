"""The loop, checkpoints, metrics, memory and reports. Takes plain typed arguments."""
