"""The kernels of the fused loss."""
