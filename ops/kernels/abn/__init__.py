"""The kernels of the layer."""
