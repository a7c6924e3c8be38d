"""The kernels: C++ for CPUs and Triton for CUDA. The back ends launch them."""
